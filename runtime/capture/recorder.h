#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "runtime/capture/delivery.h"
#include "runtime/capture/settings.h"
#include "runtime/capture/staging_ring.h"
#include "runtime/data/datasets.h"
#include "runtime/exec/executor.h"
#include "runtime/telemetry/telemetry.h"

namespace mplan {

// Turns one rank's taps, steps and evaluations into DMI's rows. A batch is begun before it is enqueued, and
// ended, in the same order, when the device has finished it. The next step may begin in between.
class Recorder final : public CaptureSink {
 public:
  // `collectives` may be null.
  Recorder(const Rank& rank, Device& device, Collectives* collectives, CaptureSettings settings,
           int32_t attempt);

  std::set<HookSet> Selections(bool training) const override;
  const HookSet& Selected() const override { return batches_.back().hooks; }
  std::function<void(int)> Bind(const pb::Op& op, const View& delivered) override;

  // Of a new run or a branch, and not of one that resumes.
  void BeginRun(int64_t first_step) const;
  void BeginStep(int64_t step, const HostBatch& batch, const Samples& samples);
  void EndStep(const StepRecord& record);

  // `position` is that of its first sample in the split. One that is given up is never ended.
  void BeginEvaluation(RunPhase phase, int64_t step, int64_t position, int64_t batches);
  void BeginEvaluationBatch(const HostBatch& batch, const Samples& samples);
  void EndEvaluationBatch();
  void EndEvaluation();

  // Puts the rows of the batches that have ended on the disk. It may be called from any thread.
  void Flush();
  CaptureCounts Close(std::chrono::milliseconds longest_sending);

  // Once rows are lost, the end of each batch calls the reaction with the cause. It may throw.
  void OnLoss(std::function<void(const std::string&)> reaction) { on_loss_ = std::move(reaction); }
  std::string CauseOfLoss() const { return store_.CauseOfLoss(); }

 private:
  // A run of batches: an evaluation, or the steps between two.
  struct Phase {
    RunPhase kind{};
    int64_t step = 0;  // The first, or the one before the evaluation.
    int32_t eval_index = 0;
    int64_t first_batch = 0;
    int64_t next_batch = 0;
    int64_t rows = 0;
  };
  struct Batch {
    HookSet hooks;
    RowKey key;
    std::vector<int32_t> datasets;  // Of each sample.
    int64_t rows = 0;
    int64_t staged = 0;  // Tensors sent to the staging ring, up to its last.
  };

  void DescribeRanks();
  void Enter(const Phase& phase);
  void Leave();
  void MarkBoundary(std::string_view type);
  void Begin(int64_t id, HookSet hooks, const HostBatch& batch, const Samples& samples);
  void End(int32_t status, bool updated);
  void ReactToLoss() const;
  bool Captures(int64_t step) const { return step % settings_.interval == 0; }

  const Rank& rank_;
  const CaptureSettings settings_;
  const int32_t attempt_;
  std::function<void(const std::string&)> on_loss_;
  std::optional<Phase> phase_;
  bool warned_of_large_rows_ = false;
  std::deque<Batch> batches_;
  CaptureStore store_;
  StagingRing staging_ring_;  // After the store, which its thread adds to.
};

}  // namespace mplan
