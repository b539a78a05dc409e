#pragma once

#include <memory>
#include <optional>

#include "runtime/cli/capture_run.h"
#include "runtime/cli/options.h"
#include "runtime/cli/prefixed_store.h"
#include "runtime/launch/control_plane.h"
#include "runtime/train/resources.h"

namespace mplan {

// One rank's run. What it opens outlives an exception from Run, because closing a communicator or
// a GPU may wait for ranks that have not yet been told of the failure.
class RankRun {
 public:
  RankRun(const RunOptions& options, const RankInfo& rank_info, Progress& progress)
      : options_(options), rank_info_(rank_info), progress_(progress) {}

  // `control_plane` is null for a run of one rank. Returns the exit status.
  int Run(const pb::Plan& plan, ControlPlane* control_plane);

  bool Captures() { return capture_ && capture_->recorder() != nullptr; }
  void CloseAfterFailure();

 private:
  int RunPhases(const pb::Plan& run, ControlPlane* control_plane);
  int RunEvaluation(const pb::Plan& run, ControlPlane* control_plane);
  // Returns once all ranks have, with the place of the phase that they start with.
  size_t ChoosePhase(const pb::Plan& run, ControlPlane* control_plane);
  Ending TrainPhase(const pb::Plan& plan, ControlPlane* control_plane);
  // Opens all that `rank_` runs with, and binds its kernels. `cluster` gets Connect's lines.
  Resources Open(ControlPlane* control_plane, std::string& cluster);
  // Gives all of that back, so that the next phase has the whole device.
  void Close(ControlPlane* control_plane);
  void CloseFiles();
  Agreement& AgreementOf(ControlPlane* control_plane) {
    return control_plane != nullptr ? control_plane->agreement() : alone_;
  }
  // For decisions that come before a plan is chosen.
  void MeetFirst(ControlPlane* control_plane);
  void Meet(ControlPlane& control_plane);
  int RunCheck(ControlPlane* control_plane);
  int RunCalibration(ControlPlane* control_plane);
  // Rank 0 gets the summary's lines on the cluster.
  std::string Connect(ControlPlane& control_plane);

  const RunOptions& options_;
  const RankInfo& rank_info_;
  Progress& progress_;
  Agreement alone_;
  std::unique_ptr<FolderLock> lock_;
  JobState job_;
  bool has_met_ = false;
  int connections_ = 0;
  std::optional<PrefixedStore> store_;
  std::optional<Rank> rank_;
  ChosenDevice chosen_;
  std::optional<Corpus> corpus_;
  std::unique_ptr<Reporter> reporter_;
  std::unique_ptr<Collectives> collectives_;
  std::optional<CaptureRun> capture_;
  std::optional<Profiler> profiler_;
  std::optional<ComputeTimer> timer_;
  std::optional<Executor> executor_;  // Last, because its graphs hold the communicators.
};

}  // namespace mplan
