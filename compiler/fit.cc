#include "compiler/fit.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "compiler/compile.h"
#include "compiler/cost/memory.h"
#include "schema/phases.h"
#include "support/units.h"

namespace mplan {
namespace {

using Change = std::vector<std::string>;  // Overrides.
using Ladder = std::vector<Change>;       // Ever larger changes of one kind.

constexpr int64_t kMostGrowth = 64;

Ladder Doubling(std::string_view key, int64_t from, int64_t limit) {
  Ladder ladder;
  for (int64_t value = 2 * from; value <= limit; value *= 2)
    ladder.push_back({fmt::format("{}={}", key, value)});
  return ladder;
}

// Each of these undoes a choice that costs memory, or that would forbid another layout.
std::vector<Change> Simplifications(const Spec& spec) {
  const ParallelSpec& parallel = spec.parallel;
  std::vector<Change> changes;
  if (!parallel.distributed_optimizer) changes.push_back({"parallel.distributed_optimizer=true"});
  if (spec.train.precision == Precision::kFp8 && spec.train.keep_fp8_weights && !parallel.fsdp)
    changes.push_back({"train.keep_fp8_weights=false"});
  if (parallel.fsdp) changes.push_back({"parallel.bucket_elements=1000000"});
  if (parallel.optimizer_instances > 1) changes.push_back({"parallel.optimizer_instances=1"});
  if (parallel.tensor > 1 && !parallel.sequence) changes.push_back({"parallel.sequence=true"});
  if (!parallel.stage_layers.empty()) changes.push_back({"parallel.stage_layers="});
  if (parallel.schedule != PipelineSchedule::kOneForwardOneBackward) {
    changes.push_back({"parallel.schedule=1f1b"});
    if (parallel.virtual_stages > 1) changes.back().emplace_back("parallel.virtual_stages=1");
  }
  return changes;
}

std::vector<Ladder> SingleChanges(const Spec& spec) {
  std::vector<Ladder> ladders = {{{"train.recompute=selective"}, {"train.recompute=auto"}}};
  for (const Change& change : Simplifications(spec)) ladders.push_back({change});
  if (spec.parallel.tensor_overlap)
    ladders.push_back({{"parallel.peer_memory=false"}, {"parallel.tensor_overlap=false"}});
  if (!spec.parallel.fsdp) {
    Change fsdp = {"parallel.fsdp=true"};
    if (!spec.parallel.distributed_optimizer) fsdp.emplace_back("parallel.distributed_optimizer=true");
    ladders.push_back({fsdp});
  }
  Ladder& offloads = ladders.emplace_back();
  if (!spec.optimizer.offload) offloads.push_back({"optimizer.offload=true"});
  if (!spec.train.offload_activations)
    offloads.push_back({"train.offload_activations=true", "train.recompute=auto"});
  if (offloads.size() == 2) offloads.push_back({offloads[0][0], offloads[1][0], offloads[1][1]});
  Ladder& smaller_batches = ladders.emplace_back();
  for (int64_t size = spec.train.micro_batch; size > 1;) {
    size = size % 2 == 0 ? size / 2 : 1;
    smaller_batches.push_back({fmt::format("train.micro_batch={}", size)});
  }
  ladders.push_back(Doubling("parallel.tensor", spec.parallel.tensor, spec.cluster.gpus_per_node));
  ladders.push_back(Doubling("parallel.pipeline", spec.parallel.pipeline, spec.cluster.Gpus()));
  if (spec.model.moe.experts > 0 && spec.model.moe.experts_per_rank == 0) {
    ladders.push_back(Doubling("parallel.expert", spec.parallel.expert, spec.model.moe.experts));
  }
  ladders.push_back(Doubling("parallel.context", spec.parallel.context, spec.cluster.Gpus()));
  ladders.push_back(Doubling("cluster.nodes", spec.cluster.nodes, spec.cluster.nodes * kMostGrowth));
  return ladders;
}

// For a model that no one key can save: ever more nodes, all spent on splitting it.
Ladder CombinedChanges(const Spec& spec) {
  int64_t tensor = spec.cluster.gpus_per_node;
  while (std::gcd(std::gcd(spec.model.heads, spec.model.ffn_hidden), spec.cluster.gpus_per_node) % tensor !=
         0)
    --tensor;
  Change lean = {"train.recompute=auto"};
  if (spec.train.micro_batch > 1) lean.emplace_back("train.micro_batch=1");
  for (const Change& change : Simplifications(spec)) lean.insert(lean.end(), change.begin(), change.end());
  Ladder ladder;
  for (int64_t nodes = spec.cluster.nodes; nodes <= spec.cluster.nodes * kMostGrowth; nodes *= 2) {
    int64_t pipeline = nodes * spec.cluster.gpus_per_node / tensor / spec.parallel.context;
    while (pipeline > spec.model.layers) pipeline /= 2;
    Change& change = ladder.emplace_back(lean);
    if (nodes != spec.cluster.nodes) change.push_back(fmt::format("cluster.nodes={}", nodes));
    if (tensor != spec.parallel.tensor) change.push_back(fmt::format("parallel.tensor={}", tensor));
    if (pipeline != spec.parallel.pipeline) change.push_back(fmt::format("parallel.pipeline={}", pipeline));
  }
  return ladder;
}

void AddFirstThatFits(const ConfigSource& source, const Config& refused, const Ladder& ladder,
                      std::vector<std::string>& hints) {
  const pb::Phase& phase = refused.settings.phase();
  for (Change change : ladder) {
    for (std::string& setting : change) {
      if (phase.index() > 0 && !setting.starts_with("cluster."))
        setting = fmt::format("phase.{}.{}", phase.names(static_cast<int>(phase.index())), setting);
    }
    ConfigSource changed = source;
    changed.overrides.insert(changed.overrides.end(), change.begin(), change.end());
    Diagnostics ignored;
    const std::optional<Config> config = LoadConfig(changed, ignored);
    // With `experts_per_rank`, another layout may be another model.
    if (!config || config->spec.model.moe.experts != refused.spec.model.moe.experts) continue;
    const pb::Plan plan = Compile(*PhasesOf(*config).at(phase.index()));
    if (!FitsWithMargin(plan)) continue;
    hints.push_back(
        fmt::format("`--set {}` fits, in {}", fmt::join(change, " --set "), FormatBytes(NeededBytes(plan))));
    if (const int64_t offloaded = OffloadedBytes(plan); offloaded > 0)
      hints.back() += fmt::format(" and {} of each node's host memory", FormatBytes(offloaded));
    return;
  }
}

}  // namespace

Diagnostic DoesNotFit(const ConfigSource& source, const Config& config, const pb::Plan& plan) {
  const pb::Program& fullest = FullestProgram(plan);
  Diagnostic refusal{.location = Locate(config.origins, ""),
                     .code = "out-of-memory",
                     .message = fmt::format("{} needs {} on a GPU that has {}",
                                            plan.has_phase() ? DescribePhase(plan.phase()) : "the run",
                                            FormatBytes(NeededBytes(plan)),
                                            FormatBytes(static_cast<int64_t>(plan.device_bytes())))};
  refusal.notes.push_back(fmt::format(
      "{} holds {}, beside a reserve of {}", plan.programs_size() > 1 ? fullest.name() : "each GPU",
      Describe(MeasureArena(fullest)), FormatBytes(static_cast<int64_t>(plan.reserve_bytes()))));
  for (const Ladder& ladder : SingleChanges(config.spec))
    AddFirstThatFits(source, config, ladder, refusal.hints);
  if (refusal.hints.empty()) AddFirstThatFits(source, config, CombinedChanges(config.spec), refusal.hints);
  if (refusal.hints.empty())
    refusal.hints.emplace_back(
        "no nearby layout fits; choose a `cluster.profile` with larger GPUs, or a smaller model");
  return refusal;
}

}  // namespace mplan
