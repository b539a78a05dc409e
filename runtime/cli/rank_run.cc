#include "runtime/cli/rank_run.h"

#include <unistd.h>

#include <cstdio>

#include "runtime/calibrate/calibrate.h"
#include "runtime/cli/outputs.h"
#include "runtime/cli/profile.h"
#include "runtime/cli/summary.h"
#include "runtime/cluster/connect.h"
#include "runtime/launch/launchers.h"
#include "runtime/launch/requeue.h"
#include "runtime/launch/stop_signals.h"
#include "runtime/selftest/rank_checks.h"
#include "runtime/train/resume.h"
#include "support/error.h"

namespace mplan {
namespace {

std::string DescribeJob(const RankInfo& rank_info) {
  const std::string process = fmt::format("process {}", getpid());
  return rank_info.job.empty() ? process : fmt::format("{}, {}", rank_info.job, process);
}

}  // namespace

int RankRun::Run(const pb::Plan& plan, ControlPlane* control_plane) {
  RequireWorldSize(rank_info_, plan, ReadEnvironment());
  const Rank& rank = rank_.emplace(plan, rank_info_.rank);
  if (options_.check) return RunCheck(control_plane);
  RequireOutputs(options_, rank_info_.rank);
  if (options_.calibrate) return RunCalibration(control_plane);
  // What a user can have got wrong comes before what is slow.
  progress_.Enter({.activity = "looking for checkpoints"});
  if (rank_info_.rank == 0) lock_ = PrepareStart(plan, HostName(), DescribeJob(rank_info_));
  progress_.Enter({.activity = "preparing the capture"});
  capture_.emplace(rank, options_);
  progress_.Enter({.activity = "opening its device"});
  chosen_ = ChooseDevice(rank, rank_info_, options_.device);
  progress_.Enter({.activity = "opening the datasets"});
  const Corpus& corpus = corpus_.emplace(plan);
  if (rank_info_.rank == 0) reporter_ = OpenReporters(plan, options_.metrics);
  const std::string cluster = control_plane != nullptr ? Connect(*control_plane) : "";
  Store* const control_store = control_plane != nullptr ? &control_plane->store() : nullptr;
  capture_->Start(*chosen_.device, collectives_.get(), control_store);

  progress_.Enter({.activity = "binding its kernels"});
  if (options_.profile) profiler_.emplace(rank, *chosen_.device);
  executor_.emplace(rank, *chosen_.device, collectives_.get(),
                    control_plane != nullptr ? &progress_ : nullptr, profiler_ ? &*profiler_ : nullptr,
                    capture_->recorder());
  const Resources resources{.rank = rank,
                            .device = *chosen_.device,
                            .collectives = collectives_.get(),
                            .executor = *executor_,
                            .corpus = corpus,
                            .agreement = control_plane != nullptr ? control_plane->agreement() : alone_,
                            .progress = progress_,
                            .reporter = reporter_.get(),
                            .lock = lock_.get(),
                            .recorder = capture_->recorder()};
  capture_->StopOnLoss(resources.agreement);
  if (control_plane != nullptr) control_plane->Barrier();
  if (rank_info_.rank == 0) {
    PrintSummary(resources);
    fmt::print("{}", cluster);
    std::fflush(stdout);
    capture_->PrintSummary();
    AnswerCtrlC();
  }
  const Ending ending = Train(resources, options_.train);
  reporter_.reset();  // It may still hold the last step's line.
  progress_.Enter({.activity = "storing the last captured rows"});
  const std::optional<std::string> loss = capture_->Finish(control_store, ending);
  CloseFiles();
  if (loss) {
    ForbidRequeue();
    throw Error("{}", *loss);
  }
  if (profiler_) {
    const Profiler::Step step = profiler_->LatestStep();
    if (rank_info_.rank == 0) PrintProfile(rank, *chosen_.device, step);
    WriteTrace(rank, step, TracePath(options_.trace, rank_info_.rank));
  }
  return ending == Ending::kStoppedEarly ? kExitResumable : 0;
}

int RankRun::RunCheck(ControlPlane* control_plane) {
  progress_.Enter({.activity = "opening its device"});
  chosen_ = ChooseDevice(*rank_, rank_info_, options_.device);
  options_.check({.rank = *rank_,
                  .rank_info = rank_info_,
                  .chosen = chosen_,
                  .shares_gpu = options_.device.share_gpu,
                  .control_plane = control_plane,
                  .progress = progress_,
                  .connect = [this, control_plane]() -> Collectives& {
                    Connect(*control_plane);
                    return *collectives_;
                  }});
  return 0;
}

void RankRun::CloseAfterFailure() {
  if (capture_) capture_->Abandon();
  CloseFiles();
}

void RankRun::CloseFiles() {
  capture_.reset();
  reporter_.reset();
  lock_.reset();
}

int RankRun::RunCalibration(ControlPlane* control_plane) {
  progress_.Enter({.activity = "opening its device"});
  chosen_ = ChooseDevice(*rank_, rank_info_, options_.device);
  if (control_plane != nullptr) fmt::print("{}", Connect(*control_plane));
  Calibrate({.rank = *rank_,
             .rank_info = rank_info_,
             .chosen = chosen_,
             .shares_gpu = options_.device.share_gpu,
             .control_plane = control_plane,
             .collectives = collectives_.get(),
             .progress = progress_},
            *options_.calibrate);
  return 0;
}

std::string RankRun::Connect(ControlPlane& control_plane) {
  control_plane.Agree({.data_fingerprint = fmt::format("{:016x}", corpus_ ? corpus_->Fingerprint() : 0),
                       .gpu_uuid = chosen_.gpu_uuid,
                       .shares_gpu = options_.device.share_gpu});
  if (rank_info_.rank == 0 && chosen_.is_gpu() && !options_.device.share_gpu) WarnOfHiddenGpus(rank_info_);
  const Joining joining{.rank = *rank_,
                        .device = *chosen_.device,
                        .agreement = control_plane.agreement(),
                        .progress = progress_,
                        .shares_gpu = options_.device.share_gpu,
                        .trains = !options_.calibrate && !options_.check};
  RankFindings findings;
  if (chosen_.is_gpu()) {
    std::unique_ptr<Nccl> made = MakeNccl(*rank_, control_plane.store(), *chosen_.device);
    Nccl& nccl = *made;
    collectives_ = std::move(made);  // So that it outlives a failure.
    findings = ConnectAndCheck(joining, nccl);
  } else {
    progress_.Enter({.activity = "connecting through Gloo", .awaits_others = true});
    collectives_ = ConnectGloo(*rank_, control_plane.store(), control_plane.Address());
    findings = CheckOnCpu(joining, *collectives_);
  }
  findings.node = rank_info_.node;
  return GatherReport(joining, control_plane.store(), findings,
                      /*has_own_gpus=*/chosen_.is_gpu() && !joining.shares_gpu);
}

}  // namespace mplan
