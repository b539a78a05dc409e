#pragma once

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/telemetry/straggler.h"
#include "schema/plan.pb.h"

namespace mplan {

// Where a step's tokens went. A pair is a token and one of the experts that it chose.
struct RoutingRecord {
  std::optional<double> balance_loss;  // Both are unweighted means over expert layers and tokens.
  std::optional<double> z_loss;
  int64_t dropped_tokens = 0;  // Pairs, in all layers.
  double dropped_fraction = 0;
  double load_max = 0;  // The busiest expert's pairs over an even share: the mean over layers.
  double load_min = 0;
  std::optional<double> rank_load_max;              // Likewise the busiest rank's, with expert parallelism.
  std::vector<std::vector<int64_t>> expert_tokens;  // Pairs by layer and expert, dropped ones too.
};

// Each has one for the embedding, one for each layer, and one for all that follows them.
struct LayerNorms {
  std::vector<double> gradients;  // Before clipping.
  std::vector<double> weights;    // Before the update.
  std::vector<double> updates;
};

// A step whose loss or gradient is far too large, and what it read.
struct Spike {
  struct Share {
    int64_t samples = 0;
    std::set<int64_t> documents;
  };
  std::optional<double> usual_loss;  // Absent if the gradient alone stood out.
  int64_t first_sample = 0;
  std::map<std::string, Share> datasets;  // By path. None with synthetic tokens.
};

struct StepRecord {
  int64_t step = 0;      // From 1.
  double loss = 0;       // NaN, like the norm, for a batch that was passed over.
  double grad_norm = 0;  // Not finite after an overflow.
  double lr = 0;
  std::optional<double> loss_scale;  // In fp16: the scale that the next step will use.
  bool skipped = false;
  int64_t batch = 0;
  int64_t consumed_samples = 0;  // This step's included, as are its tokens.
  int64_t consumed_tokens = 0;
  double step_seconds = 0;
  double tokens_per_s = 0;               // Of the whole run.
  std::optional<double> mfu;             // A fraction; unknown on the CPU.
  std::optional<int64_t> device_bytes;   // In use on this rank's GPU.
  std::optional<RoutingRecord> routing;  // With experts.
  std::optional<LayerNorms> layer_norms;
  // By name, the means of the losses that training adds to the next token's, before their weights.
  std::map<std::string, double> other_losses;
  std::optional<Spike> spike;
  std::vector<Straggler> stragglers;  // Those found since the step before.

  // The step was skipped because its gradient is not finite.
  bool overflowed() const { return skipped && !std::isfinite(grad_norm); }
};

struct EvaluationRecord {
  int64_t step = 0;
  std::string split;  // "validation" or "test"
  double loss = 0;
  std::string source;    // The one dataset that it is of, as the config writes its path, or empty.
  bool is_whole = true;  // It covers all that the evaluation read.
};

struct CheckpointRecord {
  int64_t step = 0;
  std::filesystem::path path;
  int64_t bytes = 0;
  double stall_seconds = 0;  // For which training paused.
  double write_seconds = 0;  // In the background.
};

// Receives a run's results, on the one rank that reports.
class Reporter {
 public:
  virtual ~Reporter() = default;
  virtual void Report(const StepRecord& record) = 0;
  virtual void Report(const EvaluationRecord& record) = 0;
  virtual void Report(const CheckpointRecord& record);
  // A line for people.
  virtual void Say(const std::string& /*line*/) {}
  // Where the run will end, which after a resume with other batches is not where the plan says.
  virtual void Expect(int64_t /*steps*/, int64_t /*samples*/) {}
};

// The progress line, the metrics file if a path is given, and TensorBoard events if the plan
// names a folder. A path that cannot be written is an error now, not after the first step.
std::unique_ptr<Reporter> OpenReporters(const pb::Plan& plan,
                                        const std::optional<std::filesystem::path>& metrics);

}  // namespace mplan
