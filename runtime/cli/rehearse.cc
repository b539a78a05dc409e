#include "runtime/cli/rehearse.h"

#include <algorithm>
#include <cstdio>

#include "runtime/cli/capture_run.h"
#include "runtime/cli/outputs.h"
#include "runtime/cli/profile.h"
#include "runtime/cli/summary.h"
#include "runtime/cli/trial.h"
#include "runtime/comm/variables.h"
#include "runtime/telemetry/reporters.h"
#include "schema/phases.h"
#include "schema/plan_file.h"
#include "schema/rehearsal.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

pb::Plan OnSyntheticTokens(pb::Plan plan) {
  plan.mutable_data()->clear_paths();
  plan.mutable_data()->clear_weights();
  return plan;
}

pb::Plan WithoutPeers(pb::Plan plan) {
  for (pb::Program& program : *plan.mutable_programs()) StandInForPeers(program);
  return plan;
}

class Stopwatch final : public Reporter {
 public:
  Stopwatch(const pb::Plan& plan, const std::optional<std::filesystem::path>& metrics)
      : metrics_(metrics ? OpenMetricsFile(plan, *metrics) : nullptr) {}

  void Report(const StepRecord& record) override {
    steps_.push_back(record);
    fmt::print("step {}: {:.4g} s\n", record.step, record.step_seconds);
    std::fflush(stdout);
    // The routing's figures would be those of the fake ranks.
    steps_.back().routing.reset();
    if (metrics_) metrics_->Report(steps_.back());
  }
  void Report(const EvaluationRecord& record) override {
    if (metrics_) metrics_->Report(record);
  }

  const StepRecord& last() const { return steps_.back(); }
  std::optional<int64_t> PeakBytes() const {
    return std::ranges::max(steps_, {}, &StepRecord::device_bytes).device_bytes;
  }

 private:
  std::unique_ptr<Reporter> metrics_;
  std::vector<StepRecord> steps_;
};

void Conclude(const Rank& rank, const Stopwatch& watch, bool links) {
  const auto arena = static_cast<int64_t>(rank.program().arena_bytes());
  const auto reserve = static_cast<int64_t>(rank.plan().reserve_bytes());
  const std::optional<int64_t> used = watch.PeakBytes();
  fmt::print("planned  {} (arena {} + reserve {})\n", FormatBytes(arena + reserve), FormatBytes(arena),
             FormatBytes(reserve));
  fmt::print("in use   {}\n",
             used ? fmt::format("{} (arena + {})", FormatBytes(*used), FormatBytes(*used - arena))
                  : "not measured on the CPU");
  const int count = MicroBatches(rank.plan(), watch.last().batch);
  fmt::print("step     {:.4g} s for {} micro-batch{}\n", watch.last().step_seconds, FormatCount(count),
             count == 1 ? "" : "es");
  if (WorldSize(rank.plan()) > 1)
    fmt::print("not measured: NCCL's part of the reserve, {}, and waits for other ranks\n",
               links ? "the links' speed, which is the profile's" : "communication");
  std::fflush(stdout);
  if (used && *used > arena + reserve) {
    throw Error("the memory in use exceeds the plan by {}; that counts any other process on this GPU",
                FormatBytes(*used - arena - reserve));
  }
}

void RehearsePhase(const RunOptions& options, pb::Plan phase) {
  const pb::Plan plan = WithoutPeers(
      OnSyntheticTokens(ForTrial(std::move(phase), options.train.stop_after.value_or(kTrialSteps))));
  if (*options.rehearse >= WorldSize(plan)) {
    throw Error("{} has no rank {}: its ranks are 0 to {}", options.plan.string(), *options.rehearse,
                WorldSize(plan) - 1);
  }
  const Rank rank(plan, *options.rehearse);
  RequireOutputs(options, rank.index());
  const Corpus corpus(plan);
  Stopwatch watch(plan, options.metrics);
  const ChosenDevice chosen = ChooseDevice(rank, {.local_rank = 0}, options.device);
  fmt::print("{} on {}: rehearsing rank {} ({}) of {}, on synthetic tokens\n", plan.name(),
             chosen.device->Name(), rank.index(), rank.program().name(), DescribeLayout(plan));
  std::fflush(stdout);

  const std::unique_ptr<Collectives> peers = MakeFakeCollectives(rank, *chosen.device, options.links);
  CaptureRun capture(rank, options);
  capture.Start(*chosen.device, peers.get(), /*control_store=*/nullptr);
  std::optional<Profiler> profiler;
  if (options.profile) profiler.emplace(rank, *chosen.device);
  Progress progress;  // Its marks take time, as in a run.
  const Executor executor(rank, *chosen.device, peers.get(), &progress, profiler ? &*profiler : nullptr,
                          capture.recorder());
  PrintFallbacks(executor);
  Agreement alone;
  JobState job;
  Train({.rank = rank,
         .device = *chosen.device,
         .collectives = peers.get(),
         .executor = executor,
         .corpus = corpus,
         .agreement = alone,
         .progress = progress,
         .reporter = &watch,
         .recorder = capture.recorder()},
        {.dump_folder = options.train.dump_folder, .stops_on_divergence = false}, job);
  if (profiler) {
    const Profiler::Step step = profiler->LatestStep();
    PrintProfile(rank, *chosen.device, step);
    WriteTrace(rank, step, options.trace);
    fmt::print("\n");
  }
  Conclude(rank, watch, options.links);
}

}  // namespace

void Rehearse(const RunOptions& options) {
  RestoreGpuQueues(/*speaks=*/true);
  const pb::Plan run = LoadPlan(options.plan).plan;
  // Each phase would replace the files of the one before.
  if (!run.has_phase() || !options.phase.empty() || options.profile || options.train.dump_folder)
    return RehearsePhase(options,
                         OnePhase(run, options.phase, options.profile ? "--profile" : "--dump-tensors"));
  for (const pb::Plan* plan : PhasesOf(run)) {
    const uint32_t index = plan->phase().index();
    fmt::print("{}{}\n", index > 0 ? "\n" : "", DescribePhase(plan->phase()));
    RehearsePhase(options, OnePhase(run, std::to_string(index + 1), "--rehearse"));
  }
}

}  // namespace mplan
