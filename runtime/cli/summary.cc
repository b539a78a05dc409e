#include "runtime/cli/summary.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "runtime/data/expand_path.h"
#include "schema/host_memory.h"
#include "schema/phases.h"
#include "schema/segments.h"
#include "support/units.h"

namespace mplan {
namespace {

std::string LargestArena(const pb::Plan& plan) {
  return FormatBytes(static_cast<int64_t>(
      std::ranges::max_element(plan.programs(), {}, &pb::Program::arena_bytes)->arena_bytes()));
}

}  // namespace

std::string DescribeLayout(const pb::Plan& plan) {
  if (WorldSize(plan) == 1) return "1 rank";
  std::vector<std::string> factors;
  for (const auto& [axis, name] : {std::pair(pb::TENSOR, "tensor"), std::pair(pb::CONTEXT, "context"),
                                   std::pair(pb::PIPELINE, "pipeline"), std::pair(pb::DATA, "data")}) {
    if (GroupSize(plan, axis) > 1) factors.push_back(fmt::format("{} {}", name, GroupSize(plan, axis)));
  }
  return fmt::format("{} ranks as {}", FormatCount(WorldSize(plan)), fmt::join(factors, " x "));
}

void PrintFallbacks(const Executor& executor) {
  for (const std::string& reason : executor.fallbacks())
    fmt::print("fallback, which allocates outside the arena: {}\n", reason);
}

void PrintSummary(const Resources& run) {
  const pb::Plan& plan = run.rank.plan();
  const int64_t steps = TotalSteps(plan.training());
  fmt::print("{} on {}: {} {} in {}, arena {}\n", plan.name(), run.device.Name(), FormatCount(steps),
             steps == 1 ? "step" : "steps", PrecisionName(plan), LargestArena(plan));
  if (WorldSize(plan) > 1)
    fmt::print("{}, {} to a node\n", DescribeLayout(plan), plan.placement().gpus_per_node());
  if (const int64_t offloaded = HostArenaBytes(plan); offloaded > 0)
    fmt::print("offload: {} of pinned host memory a rank\n", FormatBytes(offloaded));
  PrintFallbacks(run.executor);
  if (const pb::Checkpointing& saves = plan.checkpointing(); saves.dir().empty()) {
    fmt::print("nothing is saved, because `checkpoint.dir` is not set\n");
  } else {
    fmt::print("checkpoints: {} each, in {}, through {} of host memory a rank\n",
               FormatBytes(CheckpointBytes(plan)), ExpandPath(saves.dir()).string(),
               FormatBytes(SnapshotBytes(plan)));
  }
  std::fflush(stdout);
}

void PrintEvaluationSummary(const Resources& run) {
  const pb::Plan& plan = run.rank.plan();
  fmt::print("{} on {}: an evaluation in {} on {}, arena {}\n", plan.name(), run.device.Name(),
             PrecisionName(plan), DescribeLayout(plan), LargestArena(plan));
  if (plan.has_phase()) fmt::print("with the plan of {}\n", DescribePhase(plan.phase()));
  PrintFallbacks(run.executor);
  std::fflush(stdout);
}

}  // namespace mplan
