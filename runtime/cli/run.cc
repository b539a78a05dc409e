#include "runtime/cli/run.h"

#include <chrono>
#include <csignal>
#include <thread>

#include "runtime/calibrate/calibrate.h"
#include "runtime/cli/evaluation_plan.h"
#include "runtime/cli/rank_run.h"
#include "runtime/cli/trial.h"
#include "runtime/comm/nccl.h"
#include "runtime/comm/variables.h"
#include "runtime/launch/control_plane.h"
#include "runtime/launch/faults.h"
#include "runtime/launch/launchers.h"
#include "runtime/launch/local.h"
#include "runtime/launch/restarts.h"
#include "runtime/launch/secret.h"
#include "runtime/launch/stop_signals.h"
#include "runtime/telemetry/standard_streams.h"
#include "schema/phases.h"
#include "support/error.h"
#include "support/hash.h"

namespace mplan {
namespace {

// A model diverges on all ranks at once, and the first to say so ends the others. Their last rows matter
// most.
constexpr auto kTimeToStoreRows = std::chrono::seconds(2);

// Ranks compare hashes, so one that profiles must not pass for one that trains.
StoredPlan LoadPlanFor(const RunOptions& options) {
  if (options.calibrate || options.check) return PlanCalibration(options.plan);
  StoredPlan stored = LoadPlan(options.plan);
  if (options.evaluate) {
    if (!options.phase.empty()) stored.plan = OnePhase(stored.plan, options.phase, "--evaluate");
    return {.plan = ForEvaluation(std::move(stored.plan)),
            .hash = Hash("evaluate " + options.phase, stored.hash)};
  }
  if (!options.profile) return stored;
  return {.plan = ForTrial(OnePhase(stored.plan, options.phase, "--profile"),
                           options.train.stop_after.value_or(kTrialSteps)),
          .hash = Hash("profile " + options.phase, stored.hash)};
}

// Even during the set-up, these must not end a job that would requeue itself.
void CatchWarningsOfTheEnd(const pb::Plan& plan) {
  if (!plan.checkpointing().dir().empty()) CatchStopSignals({SIGUSR1, SIGUSR2});
}

int RunAlone(const RunOptions& options, const RankInfo& rank_info, const pb::Plan& plan) {
  CatchWarningsOfTheEnd(plan);
  RestoreGpuQueues(/*speaks=*/true);
  Progress progress;
  RankRun run(options, rank_info, progress);
  try {
    return run.Run(plan, nullptr);
  } catch (const std::exception&) {
    run.CloseAfterFailure();
    throw;
  }
}

// Even a rank with no plan joins the others, to tell them `fault`.
int RunWithPeers(const RunOptions& options, const RankInfo& rank_info, const Secret& secret,
                 const StoredPlan* plan, const std::string& fault = "") {
  if (plan != nullptr) CatchWarningsOfTheEnd(plan->plan);
  RestoreGpuQueues(/*speaks=*/rank_info.rank == 0);
  if (plan != nullptr && options.device.kind != "cpu")
    PrepareNccl(plan->plan, rank_info.rank, options.device.share_gpu);
  Progress progress;
  ControlPlane control_plane(rank_info, secret, options.plan, plan, progress);
  if (plan == nullptr) control_plane.Fail(Error("{}", fault));
  RankRun run(options, rank_info, progress);
  int status = 0;
  try {
    status = run.Run(plan->plan, &control_plane);
  } catch (const std::exception& error) {
    const bool captures = run.Captures();
    run.CloseAfterFailure();
    if (captures) std::this_thread::sleep_for(kTimeToStoreRows);
    control_plane.Fail(error);
  }
  control_plane.Finish(status);
  return status;
}

int RunLaunched(const RunOptions& options, const Environment& environment) {
  RankInfo rank_info = FindRankInfo(environment);
  if (rank_info.world == 1) return RunAlone(options, rank_info, LoadPlanFor(options).plan);
  std::optional<StoredPlan> plan;
  std::string fault;
  try {
    plan = LoadPlanFor(options);
  } catch (const Error& error) {
    fault = error.what();
  }
  std::optional<Secret> secret;
  try {
    rank_info.rendezvous = FindRendezvousAddress(rank_info, environment);
    secret = Secret::Find(environment);
  } catch (const Error&) {
    // The ranks cannot tell each other anything, so each gives the first thing that is wrong.
    if (!plan) throw Error("{}", fault);
    RequireWorldSize(rank_info, plan->plan, environment);
    throw;
  }
  return RunWithPeers(options, rank_info, *secret, plan ? &*plan : nullptr, fault);
}

// Rank 0, where this machine has all the ranks.
RankInfo WholeJobRankInfo(const pb::Plan& plan, const Environment& environment) {
  if (const RankInfo outer = FindRankInfo(environment);
      outer.world > 1 && outer.launcher != Launcher::kVariables) {
    throw Error(
        "--local starts all of the plan's ranks, and {} has started it {} times; leave --local out, or add "
        "--node-rank and --master",
        LauncherName(outer.launcher), outer.world);
  }
  RankInfo rank_info{.launcher = Launcher::kLocal,
                     .world = WorldSize(plan),
                     .local_rank = 0,
                     .local_count = WorldSize(plan),
                     .node = HostName()};
  if (rank_info.world == 1) return rank_info;
  const auto listener = std::make_shared<Socket>(Socket::Listen("127.0.0.1", 0));
  rank_info.rendezvous = {.host = "127.0.0.1", .ports = {listener->Port()}, .listener = listener};
  return rank_info;
}

LocalEnding StartLocalRanks(const RunOptions& options, const StoredPlan& plan,
                            const Environment& environment) {
  const RankInfo first = options.node_rank
                             ? NodeRankInfo(plan.plan, *options.node_rank, options.master, environment)
                             : WholeJobRankInfo(plan.plan, environment);
  if (first.world == 1 && options.restarts == 0) return {.status = RunAlone(options, first, plan.plan)};
  const Secret secret = first.local_count == first.world ? Secret::Draw() : Secret::Find(environment);
  CatchWarningsOfTheEnd(plan.plan);
  return RunLocalRanks(first.rank, first.local_count, [&](int rank) {
    RankInfo rank_info = first;
    rank_info.rank = rank;
    rank_info.local_rank = rank - first.rank;
    try {
      return first.world == 1 ? RunAlone(options, first, plan.plan)
                              : RunWithPeers(options, rank_info, secret, &plan);
    } catch (const std::exception& error) {
      NoteFault(KindOfFault(error), rank);
      PrintErrors(error.what());
      return kExitFailed;
    }
  });
}

int RunLocally(const RunOptions& options, const Environment& environment) {
  const StoredPlan plan = LoadPlanFor(options);
  const auto start = [&] { return StartLocalRanks(options, plan, environment); };
  if (options.restarts == 0) return start().status;
  if (plan.plan.checkpointing().dir().empty()) {
    throw Error("--restarts goes on from the newest checkpoint, and {} saves none; set `checkpoint.dir`",
                options.plan.string());
  }
  return RunWithRestarts(options.restarts, start);
}

}  // namespace

int RunPlan(const RunOptions& options) {
  DropFailedPrints();
  RaiseDescriptorLimit();
  try {
    return options.local ? RunLocally(options, ReadEnvironment()) : RunLaunched(options, ReadEnvironment());
  } catch (const std::exception& error) {
    NoteFault(KindOfFault(error));
    throw;
  }
}

}  // namespace mplan
