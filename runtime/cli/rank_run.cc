#include "runtime/cli/rank_run.h"

#include <unistd.h>

#include <cstdio>
#include <ranges>
#include <utility>

#include "runtime/calibrate/calibrate.h"
#include "runtime/cli/outputs.h"
#include "runtime/cli/profile.h"
#include "runtime/cli/summary.h"
#include "runtime/cluster/connect.h"
#include "runtime/data/expand_path.h"
#include "runtime/launch/launchers.h"
#include "runtime/launch/requeue.h"
#include "runtime/launch/stop_signals.h"
#include "runtime/selftest/rank_checks.h"
#include "runtime/train/evaluate.h"
#include "runtime/train/resume.h"
#include "schema/phases.h"
#include "support/error.h"

namespace mplan {
namespace {

std::string DescribeJob(const RankInfo& rank_info) {
  const std::string process = fmt::format("process {}", getpid());
  return rank_info.job.empty() ? process : fmt::format("{}, {}", rank_info.job, process);
}

std::filesystem::path FindScoredWeights(const pb::Plan& run, const std::string& given) {
  const std::string& folder = run.checkpointing().init_from();  // Where ForEvaluation has put it.
  if (given.empty() && folder.empty())
    throw Error("the plan has no `checkpoint.dir`, so name the weights, as in `--evaluate CHECKPOINT`");
  try {
    return FindWeights(given.empty() ? ExpandPath(folder) : std::filesystem::path(given));
  } catch (const Error& error) {
    throw Error("--evaluate finds no weights: {}", error.what());
  }
}

}  // namespace

int RankRun::Run(const pb::Plan& plan, ControlPlane* control_plane) {
  RequireWorldSize(rank_info_, plan, ReadEnvironment());
  rank_.emplace(plan, rank_info_.rank);
  if (options_.check) return RunCheck(control_plane);
  RequireOutputs(options_, rank_info_.rank);
  if (options_.calibrate) return RunCalibration(control_plane);
  return options_.evaluate ? RunEvaluation(plan, control_plane) : RunPhases(plan, control_plane);
}

int RankRun::RunPhases(const pb::Plan& run, ControlPlane* control_plane) {
  // What a user can have got wrong comes before what is slow.
  progress_.Enter({.activity = "looking for checkpoints"});
  if (rank_info_.rank == 0) {
    job_.time.Open();
    lock_ = PrepareStart(run, HostName(), DescribeJob(rank_info_));
  }
  const std::vector<const pb::Plan*> phases = PhasesOf(run);
  size_t index = run.has_phase() ? ChoosePhase(run, control_plane) : 0;
  while (true) {
    const Ending ending = TrainPhase(*phases.at(index), control_plane);
    if (ending == Ending::kFinished || ending == Ending::kStoppedEarly) {
      CloseFiles();
      if (rank_info_.rank == 0 && !options_.profile) fmt::print("{}\n", job_.time.Describe());
      std::fflush(stdout);
      return ending == Ending::kStoppedEarly ? kExitResumable : 0;
    }
    job_.time.Enter(TimeAccount::Use::kStartUp);
    Close(control_plane);
    index = ending == Ending::kPhaseIsOver ? index + 1 : ChoosePhase(run, control_plane);
  }
}

size_t RankRun::ChoosePhase(const pb::Plan& run, ControlPlane* control_plane) {
  size_t index = 0;
  if (rank_info_.rank == 0) {
    index = NextPhase(run);
    progress_.Enter({.activity = "opening the datasets of each phase"});
    CheckLaterData(run, index);
  }
  MeetFirst(control_plane);
  index = std::stoul(AgreementOf(control_plane).FirstWord(Topic::kStart, std::to_string(index)));
  // A later phase that this device has no room for fails now, and not in a week.
  for (const pb::Plan* later : PhasesOf(run) | std::views::drop(index + 1)) {
    try {
      ChooseDevice(Rank(*later, rank_info_.rank), rank_info_, options_.device);
    } catch (const Error& error) {
      throw Error("{}: {}", DescribePhase(later->phase()), error.what());
    }
  }
  return index;
}

Ending RankRun::TrainPhase(const pb::Plan& plan, ControlPlane* control_plane) {
  const Rank& rank = rank_.emplace(plan, rank_info_.rank);
  progress_.Enter({.activity = "preparing the capture"});
  capture_.emplace(rank, options_);
  std::string cluster;
  const Resources resources = Open(control_plane, cluster);
  if (rank_info_.rank == 0) {
    PrintSummary(resources);
    fmt::print("{}", cluster);
    std::fflush(stdout);
    capture_->PrintSummary();
    AnswerCtrlC();
  }
  const Ending ending = Train(resources, options_.train, job_);
  reporter_.reset();  // It may still hold the last step's line.
  progress_.Enter({.activity = "storing the last captured rows"});
  if (const std::optional<std::string> loss = capture_->Finish(store_ ? &*store_ : nullptr, ending)) {
    CloseFiles();
    ForbidRequeue();
    throw Error("{}", *loss);
  }
  if (profiler_) {
    const Profiler::Step step = profiler_->LatestStep();
    if (rank_info_.rank == 0) PrintProfile(rank, *chosen_.device, step);
    WriteTrace(rank, step, TracePath(options_.trace, rank_info_.rank));
  }
  return ending;
}

// It takes no lock, so that it can follow a run that is under way.
int RankRun::RunEvaluation(const pb::Plan& run, ControlPlane* control_plane) {
  progress_.Enter({.activity = "looking for checkpoints"});
  std::string weights =
      rank_info_.rank == 0 ? FindScoredWeights(run, options_.evaluate.value()).string() : "";
  size_t index = rank_info_.rank == 0 ? PhaseForWeights(run, weights) : 0;
  MeetFirst(control_plane);
  weights = AgreementOf(control_plane).FirstWord(Topic::kStart, weights);
  index = std::stoul(AgreementOf(control_plane).FirstWord(Topic::kStart, std::to_string(index)));
  const pb::Plan& plan = *PhasesOf(run).at(index);
  if (plan.training().eval_steps() == 0) {
    throw Error(
        "{} has no evaluation; compile it with `train.eval_steps` above 0, and with `data.validation_paths` "
        "or a validation part in `data.split`",
        options_.plan.string());
  }
  rank_.emplace(plan, rank_info_.rank);
  std::string cluster;
  const Resources resources = Open(control_plane, cluster);
  if (rank_info_.rank == 0) PrintEvaluationSummary(resources);
  EvaluateWeights(resources, weights);
  CloseFiles();
  return 0;
}

Resources RankRun::Open(ControlPlane* control_plane, std::string& cluster) {
  const Rank& rank = rank_.value();
  progress_.Enter({.activity = "opening its device"});
  chosen_ = ChooseDevice(rank, rank_info_, options_.device);
  progress_.Enter({.activity = "opening the datasets"});
  const Corpus& corpus = corpus_.emplace(rank.plan());
  if (rank_info_.rank == 0) reporter_ = OpenReporters(rank.plan(), options_.metrics);
  if (control_plane != nullptr) cluster = Connect(*control_plane);
  if (capture_) capture_->Start(*chosen_.device, collectives_.get(), store_ ? &*store_ : nullptr);
  Recorder* const recorder = capture_ ? capture_->recorder() : nullptr;

  progress_.Enter({.activity = "binding its kernels"});
  if (options_.profile) profiler_.emplace(rank, *chosen_.device);
  const bool is_compared = !options_.profile && !options_.evaluate && LikeRanks(rank) > 1;
  ComputeTimer* const timer = is_compared ? &timer_.emplace(rank, *chosen_.device) : nullptr;
  executor_.emplace(rank, *chosen_.device, collectives_.get(),
                    control_plane != nullptr ? &progress_ : nullptr, profiler_ ? &*profiler_ : nullptr,
                    recorder, timer);
  if (capture_) capture_->StopOnLoss(AgreementOf(control_plane));
  if (control_plane != nullptr) control_plane->Barrier();
  return {.rank = rank,
          .device = *chosen_.device,
          .collectives = collectives_.get(),
          .executor = *executor_,
          .corpus = corpus,
          .agreement = AgreementOf(control_plane),
          .progress = progress_,
          .reporter = reporter_.get(),
          .lock = lock_.get(),
          .recorder = recorder,
          .timer = timer};
}

void RankRun::Close(ControlPlane* control_plane) {
  progress_.Enter({.activity = "closing a phase", .awaits_others = true});
  chosen_.device->Synchronize();
  // A peer may still be receiving through the connections that are about to be closed.
  if (control_plane != nullptr) control_plane->Barrier();
  progress_.Detach();
  executor_.reset();
  timer_.reset();
  capture_.reset();
  collectives_.reset();
  corpus_.reset();
  chosen_ = {};
  // An arena is free only once the last peer that had mapped it has let go.
  if (control_plane != nullptr) control_plane->Barrier();
}

void RankRun::MeetFirst(ControlPlane* control_plane) {
  if (control_plane == nullptr || has_met_) return;
  progress_.Enter({.activity = "opening its device"});
  chosen_ = ChooseDevice(rank_.value(), rank_info_, options_.device);
  Meet(*control_plane);
  chosen_ = {};
}

void RankRun::Meet(ControlPlane& control_plane) {
  const std::string data = fmt::format("{:016x}", corpus_ ? corpus_->Fingerprint() : 0);
  if (std::exchange(has_met_, true)) {
    if (control_plane.agreement().FirstWord(Topic::kStart, data) == data) return;
    throw Error("its datasets are not those that rank 0 sees; give every node the same files");
  }
  control_plane.Agree(
      {.data_fingerprint = data, .gpu_uuid = chosen_.gpu_uuid, .shares_gpu = options_.device.share_gpu});
  if (rank_info_.rank == 0 && chosen_.is_gpu() && !options_.device.share_gpu) WarnOfHiddenGpus(rank_info_);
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
  job_.handover.Remove();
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
  Meet(control_plane);
  Store& store = store_.emplace(control_plane.store(), fmt::format("{}/", connections_++));
  const Joining joining{.rank = *rank_,
                        .device = *chosen_.device,
                        .agreement = control_plane.agreement(),
                        .progress = progress_,
                        .shares_gpu = options_.device.share_gpu,
                        .trains = !options_.calibrate && !options_.check};
  RankFindings findings;
  if (chosen_.is_gpu()) {
    std::unique_ptr<Nccl> made = MakeNccl(*rank_, store, *chosen_.device);
    Nccl& nccl = *made;
    collectives_ = std::move(made);  // So that it outlives a failure.
    findings = ConnectAndCheck(joining, nccl);
  } else {
    progress_.Enter({.activity = "connecting through Gloo", .awaits_others = true});
    collectives_ = ConnectGloo(*rank_, store, control_plane.Address());
    findings = CheckOnCpu(joining, *collectives_);
  }
  findings.node = rank_info_.node;
  return GatherReport(joining, store, findings,
                      /*has_own_gpus=*/chosen_.is_gpu() && !joining.shares_gpu);
}

}  // namespace mplan
