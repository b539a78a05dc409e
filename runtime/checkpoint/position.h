#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/history.h"
#include "runtime/kernels/step_state.h"
#include "support/error.h"

namespace mplan {

struct LossScaleState {
  double scale = 1;
  int32_t clean_streak = 0;
  int32_t overflow_credit = 0;
  int32_t stuck_steps = 0;  // Overflows in a row at a scale that cannot fall.
};

// Steps in a row that all have the same size.
struct Stretch {
  int64_t steps = 0;
  int64_t samples = 0;  // In all of them, as are the tokens.
  int64_t tokens = 0;
};

// How far a run has come. With the tensors, it is all that a resume needs: the learning rate, the
// sample order and the dropout masks are functions of it.
struct Position {
  int64_t step = 0;
  int64_t consumed_samples = 0;
  int64_t consumed_tokens = 0;
  std::vector<Stretch> stretches;  // They add up to those three.
  History history;
  int64_t validation_samples = 0;
  bool owes_validation = false;  // It was saved before this step's had ended.
  int64_t updates = 0;           // Steps that were not skipped, and their samples and tokens.
  int64_t trained_samples = 0;
  int64_t trained_tokens = 0;
  std::optional<LossScaleState> loss_scale;
  std::vector<float> amax_history;
  NormRange norm_range;
  std::optional<double> rate;  // That the schedule has reached.
};

// The phase that a position lies in, and the run's counts when that began. In the first, all are zero.
struct PhaseRecord {
  int index = 0;
  std::string name;
  Stretch consumed;
  Stretch trained;                    // Its steps are the updates.
  std::vector<int64_t> earlier_ends;  // The last step of each phase before it.
  std::optional<double> rate;
};

// Its message is the middle of a Damage's.
struct Malformed : Error {
  using Error::Error;
};

// At most 2^60 by default, so that sums of counts cannot overflow. Throws Malformed.
int64_t ToCount(const nlohmann::json& value, int64_t most = int64_t{1} << 60);

nlohmann::json ToJson(const Position& position);
// Throws Malformed, or the library's own exceptions.
Position ToPosition(const nlohmann::json& object);

nlohmann::json ToJson(const PhaseRecord& phase);
PhaseRecord ToPhaseRecord(const nlohmann::json& object, const Position& position);

}  // namespace mplan
