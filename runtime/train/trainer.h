#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "runtime/train/handover.h"
#include "runtime/train/resources.h"
#include "runtime/train/time_account.h"

namespace mplan {

struct TrainOptions {
  std::optional<int64_t> stop_after;
  std::optional<std::filesystem::path> dump_folder;
  bool stops_on_divergence = true;
};

// What lasts from one phase of a job to the next.
struct JobState {
  Handover handover;
  TimeAccount time;
  int64_t pieces = 0;  // Of work that the ranks have agreed to begin.
  std::optional<std::chrono::steady_clock::time_point> started_at;
  // A phase's last checkpoint is saved before that step's validation, so it lacks those.
  std::optional<int64_t> validation_samples;
};

enum class Ending : uint8_t {
  kFinished,
  kStoppedEarly,
  kPhaseIsOver,  // The job goes on with the next.
  kFellBack,     // Nothing was trained, because the newest whole checkpoint is of an earlier phase.
};

// Initialises or resumes the model, and runs the plan's steps, validations, saves and test.
Ending Train(const Resources& resources, const TrainOptions& options, JobState& job);

}  // namespace mplan
