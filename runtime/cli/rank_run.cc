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
#include "schema/error.h"

namespace mplan {
namespace {

std::string DescribeJob(const Seat& seat) {
  const std::string process = fmt::format("process {}", getpid());
  return seat.job.empty() ? process : fmt::format("{}, {}", seat.job, process);
}

}  // namespace

int RankRun::Run(const pb::Plan& plan, Team* team) {
  RequireWorldSize(seat_, plan, ReadEnvironment());
  const Rank& rank = rank_.emplace(plan, seat_.rank);
  if (options_.check) return RunCheck(team);
  RequireOutputs(options_, seat_.rank);
  if (options_.calibrate) return RunCalibration(team);
  // What a user can have got wrong comes before what is slow.
  progress_.Enter({.activity = "looking for checkpoints"});
  if (seat_.rank == 0) lock_ = PrepareStart(plan, HostName(), DescribeJob(seat_));
  progress_.Enter({.activity = "preparing the capture"});
  capture_.emplace(rank, options_);
  progress_.Enter({.activity = "opening its device"});
  chosen_ = ChooseDevice(rank, seat_, options_.device);
  progress_.Enter({.activity = "opening the datasets"});
  const Corpus& corpus = corpus_.emplace(plan);
  if (seat_.rank == 0) reporter_ = OpenReporters(plan, options_.metrics);
  const std::string cluster = team != nullptr ? Connect(*team) : "";
  Store* const meeting = team != nullptr ? &team->store() : nullptr;
  capture_->Start(*chosen_.device, collectives_.get(), meeting);

  progress_.Enter({.activity = "binding its kernels"});
  if (options_.profile) profiler_.emplace(rank, *chosen_.device);
  executor_.emplace(rank, *chosen_.device, collectives_.get(), team != nullptr ? &progress_ : nullptr,
                    profiler_ ? &*profiler_ : nullptr, capture_->recorder());
  const Resources resources{.rank = rank,
                            .device = *chosen_.device,
                            .collectives = collectives_.get(),
                            .executor = *executor_,
                            .corpus = corpus,
                            .agreement = team != nullptr ? team->agreement() : alone_,
                            .progress = progress_,
                            .reporter = reporter_.get(),
                            .lock = lock_.get(),
                            .recorder = capture_->recorder()};
  capture_->StopOnLoss(resources.agreement);
  if (team != nullptr) team->Barrier();
  if (seat_.rank == 0) {
    PrintSummary(resources);
    fmt::print("{}", cluster);
    std::fflush(stdout);
    capture_->PrintSummary();
    AnswerCtrlC();
  }
  const Ending ending = Train(resources, options_.train);
  reporter_.reset();  // It may still hold the last step's line.
  progress_.Enter({.activity = "storing the last captured rows"});
  const std::optional<std::string> loss = capture_->Finish(meeting, ending);
  CloseFiles();
  if (loss) {
    ForbidRequeue();
    throw Error("{}", *loss);
  }
  if (profiler_) {
    const Profiler::Step step = profiler_->LatestStep();
    if (seat_.rank == 0) PrintProfile(rank, *chosen_.device, step);
    WriteTrace(rank, step, TracePath(options_.trace, seat_.rank));
  }
  return ending == Ending::kStoppedEarly ? kExitResumable : 0;
}

int RankRun::RunCheck(Team* team) {
  progress_.Enter({.activity = "opening its device"});
  chosen_ = ChooseDevice(*rank_, seat_, options_.device);
  options_.check({.rank = *rank_,
                  .seat = seat_,
                  .chosen = chosen_,
                  .shares_gpu = options_.device.share_gpu,
                  .team = team,
                  .progress = progress_,
                  .connect = [this, team]() -> Collectives& {
                    Connect(*team);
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

int RankRun::RunCalibration(Team* team) {
  progress_.Enter({.activity = "opening its device"});
  chosen_ = ChooseDevice(*rank_, seat_, options_.device);
  if (team != nullptr) fmt::print("{}", Connect(*team));
  Calibrate({.rank = *rank_,
             .seat = seat_,
             .chosen = chosen_,
             .shares_gpu = options_.device.share_gpu,
             .team = team,
             .collectives = collectives_.get(),
             .progress = progress_},
            *options_.calibrate);
  return 0;
}

std::string RankRun::Connect(Team& team) {
  team.Agree({.data_fingerprint = fmt::format("{:016x}", corpus_ ? corpus_->Fingerprint() : 0),
              .gpu_uuid = chosen_.gpu_uuid,
              .shares_gpu = options_.device.share_gpu});
  if (seat_.rank == 0 && chosen_.is_gpu() && !options_.device.share_gpu) WarnOfHiddenGpus(seat_);
  const Joining joining{.rank = *rank_,
                        .device = *chosen_.device,
                        .agreement = team.agreement(),
                        .progress = progress_,
                        .shares_gpu = options_.device.share_gpu,
                        .times_links = !options_.calibrate && !options_.check};
  RankFindings findings;
  if (chosen_.is_gpu()) {
    std::unique_ptr<Nccl> made = MakeNccl(*rank_, team.store(), *chosen_.device);
    Nccl& nccl = *made;
    collectives_ = std::move(made);  // So that it outlives a failure.
    findings = ConnectAndCheck(joining, nccl);
  } else {
    progress_.Enter({.activity = "connecting through Gloo", .awaits_others = true});
    collectives_ = ConnectGloo(*rank_, team.store(), team.Address());
    findings = CheckOnCpu(joining, *collectives_);
  }
  findings.node = seat_.node;
  return GatherReport(joining, team.store(), findings,
                      /*has_own_gpus=*/chosen_.is_gpu() && !joining.shares_gpu);
}

}  // namespace mplan
