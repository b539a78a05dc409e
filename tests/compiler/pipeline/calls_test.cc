#include "compiler/pipeline/calls.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "tests/compiler/plans.h"

namespace mplan {
namespace {

struct Pipeline {
  int ranks = 1;
  int chunks = 1;
  int group = 1;
  bool zero_bubble = false;
  int micro_batches = 1;
  Transfers transfers = Transfers::kBlocking;

  std::string Name() const {
    return fmt::format("{} ranks, {} chunks, groups of {}, {} micro-batches{}", ranks, chunks, group,
                       micro_batches, zero_bubble ? ", zero-bubble" : "");
  }

  std::vector<std::vector<Call>> Calls() const {
    ParallelSpec parallel{.pipeline = ranks, .virtual_stages = chunks, .micro_batch_group = group};
    if (zero_bubble)
      parallel.schedule = chunks > 1 ? PipelineSchedule::kZeroBubbleV : PipelineSchedule::kZeroBubble;
    std::vector<StageBlocks> stages(ranks * chunks);
    int blocks = 0;
    for (StageBlocks& stage : stages) {
      stage.forward.compute = blocks++;
      stage.backward.compute = blocks++;
      if (zero_bubble) stage.weights.compute = blocks++;
      if (&stage != &stages.front())
        std::tie(stage.forward.receive, stage.backward.send) =
            std::pair(std::vector{blocks}, std::vector{blocks + 1});
      if (&stage != &stages.back())
        std::tie(stage.forward.send, stage.backward.receive) =
            std::pair(std::vector{blocks + 2}, std::vector{blocks + 3});
      blocks += 4;
    }
    return CallsOf(parallel, TrainingOrder(parallel, micro_batches), stages, micro_batches, transfers);
  }

  // The forward passes before a rank's first backward pass ends, by the schedules' papers.
  int InFlight(int rank) const {
    if (zero_bubble && chunks > 1) return 2 * ranks;
    const int later = ranks - rank - 1;
    const int warm_up = chunks > 1 ? 2 * later + (chunks - 1) * group : later;
    return std::min(warm_up + 1 + (zero_bubble ? rank : 0), micro_batches * chunks);
  }
};

std::vector<Pipeline> Pipelines() {
  std::vector<Pipeline> pipelines;
  for (const int ranks : {1, 2, 3, 4, 8}) {
    for (const int micro_batches : {1, 2, 3, 7, 8, 25, 64}) {
      pipelines.push_back({.ranks = ranks, .micro_batches = micro_batches});
      if (ranks > 1)
        pipelines.push_back({.ranks = ranks, .zero_bubble = true, .micro_batches = micro_batches});
    }
    if (ranks == 1) continue;
    for (const int micro_batches : {2 * ranks, 5 * ranks + 1, 1000})
      pipelines.push_back({.ranks = ranks, .chunks = 2, .zero_bubble = true, .micro_batches = micro_batches});
    for (const int chunks : {2, 3}) {
      for (const int group : {ranks, ranks + 1, 2 * ranks}) {
        for (const int micro_batches : {group, 2 * group, 3 * group + ranks, 40 * group})
          pipelines.push_back(
              {.ranks = ranks, .chunks = chunks, .group = group, .micro_batches = micro_batches});
      }
    }
  }
  for (Pipeline pipeline : std::vector(pipelines)) {
    pipeline.transfers = Transfers::kOverlapped;
    if (pipeline.chunks > 1 || pipeline.zero_bubble) pipelines.push_back(pipeline);
  }
  return pipelines;
}

TEST(Calls, AFoldedScheduleExpandsToItsCalls) {
  int folded = 0;
  for (const Pipeline& pipeline : Pipelines()) {
    for (const std::vector<Call>& calls : pipeline.Calls()) {
      const pb::Schedule schedule = Fold(calls, pipeline.micro_batches);
      EXPECT_TRUE(Expand(schedule, pipeline.micro_batches) == calls) << pipeline.Name();
      folded += schedule.body().empty() ? 0 : 1;
    }
  }
  EXPECT_GT(folded, 100);
}

// The one more is a slot that is still being sent from while the next is received into.
TEST(Calls, SlotsAreWhatTheScheduleNeedsOrOneMore) {
  for (const Pipeline& pipeline : Pipelines()) {
    const auto calls = pipeline.Calls();
    for (int rank = 0; rank < pipeline.ranks; ++rank) {
      const int slots = std::ranges::max(calls[rank], {}, &Call::slot).slot + 1;
      EXPECT_GE(slots, pipeline.InFlight(rank)) << pipeline.Name() << ", rank " << rank;
      EXPECT_LE(slots, pipeline.InFlight(rank) + 1) << pipeline.Name() << ", rank " << rank;
    }
  }
}

int64_t PlanBytes(const std::string& layout, int layers, int micro_batches) {
  return static_cast<int64_t>(
      TinyPlan(
          fmt::format("cluster.gpus_per_node=4 parallel.pipeline=4 model.layers={} train.global_batch={} {}",
                      layers, micro_batches, layout))
          .ByteSizeLong());
}

TEST(Calls, APlanGrowsWithLayersPlusMicroBatches) {
  for (const char* layout :
       {"", "parallel.virtual_stages=2", "parallel.schedule=zero-bubble", "parallel.schedule=zb-v"}) {
    const int64_t for_layers = PlanBytes(layout, 32, 8) - PlanBytes(layout, 8, 8);
    const int64_t for_micro_batches = PlanBytes(layout, 8, 512) - PlanBytes(layout, 8, 8);
    // The slack is for numbers that take another byte.
    EXPECT_LE(PlanBytes(layout, 32, 512), PlanBytes(layout, 8, 8) + for_layers + for_micro_batches + 64)
        << layout;
  }
}

TEST(Calls, ALongerStepChangesOnlyACount) {
  for (const char* layout :
       {"", "parallel.virtual_stages=2", "parallel.schedule=zero-bubble", "parallel.schedule=zb-v"})
    EXPECT_LE(PlanBytes(layout, 8, 4800), PlanBytes(layout, 8, 480) + 64) << layout;
}

}  // namespace
}  // namespace mplan
