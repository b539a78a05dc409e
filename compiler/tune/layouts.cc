#include "compiler/tune/layouts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "compiler/config/run_length.h"
#include "support/units.h"

namespace mplan {
namespace {

constexpr int64_t kMostVirtualStages = 10;
// Kernels gain nothing from more tokens at a time.
constexpr int64_t kMostTokens = 65536;
// Sequences go to more context ranks than this only while each keeps so many tokens.
constexpr int64_t kUsualTensor = 16;
constexpr int64_t kUsualContext = 8;
constexpr int64_t kContextTokens = 2048;

std::vector<int64_t> Divisors(int64_t number, int64_t limit) {
  std::vector<int64_t> divisors;
  for (int64_t divisor = 1; divisor <= std::min(number, limit); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

std::vector<int64_t> Including(int64_t wanted, std::vector<int64_t> sizes) {
  if (std::ranges::count(sizes, wanted) == 0) sizes.push_back(wanted);
  return sizes;
}

LayoutFamily Pipelines(Layout layout, const Spec& spec, const Layout& wanted) {
  LayoutFamily family;
  const int64_t gpus = spec.cluster.Gpus();
  for (const int64_t pipeline : Divisors(gpus / (layout.tensor * layout.context), spec.model.layers)) {
    const int64_t unit = layout.micro_batch * gpus / (layout.tensor * layout.context * pipeline);
    if (spec.train.global_batch % unit != 0 || gpus % (layout.expert * layout.expert_tensor * pipeline) != 0)
      continue;
    const auto add = [&](PipelineSchedule schedule, int64_t virtual_stages) {
      const bool defers =
          schedule == PipelineSchedule::kZeroBubble || schedule == PipelineSchedule::kZeroBubbleV;
      if (layout.expert_dispatch == ExpertDispatch::kOverlapped &&
          (defers || spec.train.global_batch == unit))
        return;
      // Even the sketch of such a schedule would be too large.
      if (spec.train.global_batch / unit * pipeline * virtual_stages > kMaxStepPasses) return;
      layout.pipeline = pipeline;
      layout.schedule = schedule;
      layout.virtual_stages = virtual_stages;
      family.push_back(layout);
    };
    add(PipelineSchedule::kOneForwardOneBackward, 1);
    if (pipeline == 1) continue;
    add(PipelineSchedule::kZeroBubble, 1);
    if (2 * pipeline <= spec.model.layers) add(PipelineSchedule::kZeroBubbleV, 2);
    if (spec.train.global_batch / unit % pipeline != 0) continue;
    const int64_t most_chunks = std::max(kMostVirtualStages, wanted.virtual_stages);
    for (int64_t chunks = 2; chunks <= std::min(most_chunks, spec.model.layers / pipeline); ++chunks)
      add(PipelineSchedule::kInterleaved, chunks);
  }
  return family;
}

LayoutFamily WithFsdp(const LayoutFamily& pipelines, const Spec& spec) {
  LayoutFamily family = pipelines;
  if (!spec.parallel.distributed_optimizer) return family;
  for (Layout layout : pipelines) {
    layout.fsdp = ShardGroup(layout, spec, kDenseWeights).members > 1 ||
                  ShardGroup(layout, spec, kExpertWeights).members > 1;
    if (layout.fsdp) family.push_back(layout);
  }
  return family;
}

// The ways to split the dense part of a layer.
std::vector<Layout> DenseSplits(const Spec& spec, const Layout& wanted) {
  std::vector<Layout> splits;
  const int64_t gpus = spec.cluster.Gpus();
  const int64_t length = spec.model.seq_length;
  const int64_t most_tensor = std::max(
      {2 * spec.cluster.gpus_per_node, std::min(spec.cluster.NvlinkGpus(), kUsualTensor), wanted.tensor});
  const int64_t usual_context = std::max(kUsualContext, length / kContextTokens);
  for (const int64_t tensor : Divisors(std::gcd(gpus, spec.model.heads), most_tensor)) {
    for (const int64_t context : Divisors(gpus / tensor, std::max(usual_context, wanted.context))) {
      if (context > 1 && length % (2 * context) != 0) continue;
      Layout split{
          .tensor = tensor, .sequence = tensor > 1 && length / context % tensor == 0, .context = context};
      if (context == wanted.context) split.context_inner = wanted.context_inner;
      if (spec.train.fp8_attention) split.context_inner = context;
      splits.push_back(split);
      split.tensor_overlap = true;
      if (split.sequence) splits.push_back(split);
    }
  }
  return splits;
}

std::vector<ExpertDispatch> Dispatches(int64_t expert_ranks) {
  if (expert_ranks == 1) return {ExpertDispatch::kAuto};
  return {ExpertDispatch::kOverlapped, ExpertDispatch::kAllGather, ExpertDispatch::kAllToAll};
}

std::vector<Layout> WithExperts(Layout split, const Spec& spec, const Layout& wanted) {
  if (spec.model.moe.experts == 0) return {split};
  const std::vector<int64_t> parts =
      Including(wanted.expert_tensor, Including(spec.model.bias ? 1 : split.tensor, {1}));
  std::vector<Layout> splits;
  for (const int64_t expert : Divisors(spec.model.moe.experts, spec.cluster.Gpus())) {
    for (const int64_t expert_tensor : parts) {
      split.expert = expert;
      split.expert_tensor = expert_tensor;
      for (const ExpertDispatch dispatch : Dispatches(expert * expert_tensor))
        splits.emplace_back(split).expert_dispatch = dispatch;
    }
  }
  return splits;
}

}  // namespace

Layout LayoutOf(const Spec& spec) {
  const ParallelSpec& parallel = spec.parallel;
  const bool has_experts = spec.model.moe.experts > 0;
  return {.tensor = parallel.tensor,
          .sequence = parallel.sequence,
          .tensor_overlap = parallel.tensor_overlap,
          .context = parallel.context,
          .context_inner = parallel.context_inner,
          .expert = has_experts ? parallel.expert : 1,
          .expert_tensor = has_experts ? parallel.expert_tensor : 1,
          .expert_dispatch = parallel.expert_dispatch,
          .micro_batch = spec.train.micro_batch,
          .pipeline = parallel.pipeline,
          .virtual_stages = parallel.virtual_stages,
          .schedule = parallel.schedule,
          .fsdp = parallel.fsdp,
          .recompute = spec.train.recompute,
          .offload_optimizer = spec.optimizer.offload,
          .offload_activations = spec.train.offload_activations};
}

ParallelSpec PipelineOf(const Layout& layout) {
  ParallelSpec parallel = {.pipeline = layout.pipeline,
                           .virtual_stages = layout.virtual_stages,
                           .schedule = layout.schedule,
                           .micro_batch_group = layout.pipeline};
  parallel.expert_dispatch = layout.expert_dispatch;
  return parallel;
}

Spread ShardGroup(const Layout& layout, const Spec& spec, WeightKind kind) {
  if (kind == kExpertWeights && spec.model.moe.experts == 0) return {};
  const int64_t stride = kind == kDenseWeights ? layout.tensor : layout.expert * layout.expert_tensor;
  const int64_t members =
      CeilDiv(spec.cluster.Gpus(), stride * layout.pipeline * spec.parallel.optimizer_instances);
  return {.members = static_cast<int>(members),
          .nodes = static_cast<int>(CeilDiv(members, CeilDiv(spec.cluster.NvlinkGpus(), stride)))};
}

std::vector<LayoutFamily> LayoutFamilies(const Spec& spec, const Layout& wanted) {
  std::vector<LayoutFamily> families;
  for (const Layout& dense : DenseSplits(spec, wanted)) {
    const int64_t most_samples = std::max<int64_t>(1, kMostTokens * dense.context / spec.model.seq_length);
    for (Layout layout : WithExperts(dense, spec, wanted)) {
      for (const int64_t micro_batch :
           Divisors(spec.train.global_batch, std::max(most_samples, wanted.micro_batch))) {
        layout.micro_batch = micro_batch;
        if (const LayoutFamily pipelines = Pipelines(layout, spec, wanted); !pipelines.empty())
          families.push_back(WithFsdp(pipelines, spec));
      }
    }
  }
  return families;
}

std::vector<std::string> OverridesFor(const Layout& layout, const Spec& spec) {
  constexpr std::array kSchedules = {"1f1b", "interleaved", "zero-bubble", "zb-v"};
  constexpr std::array kDispatches = {"auto", "all-to-all", "all-gather", "overlapped"};
  constexpr std::array kRecomputation = {"none", "selective", "full", "auto"};
  std::vector<std::string> overrides;
  const auto set = [&overrides](std::string_view key, const auto& value) {
    overrides.push_back(fmt::format("{}={}", key, value));
  };
  // Counted by rank, the experts would change with the layout.
  if (spec.model.moe.experts_per_rank > 0) set("model.moe.experts", spec.model.moe.experts);
  set("parallel.tensor", layout.tensor);
  if (layout.tensor > 1) {
    set("parallel.sequence", layout.sequence);
    set("parallel.tensor_overlap", layout.tensor_overlap);
  }
  set("parallel.context", layout.context);
  if (spec.parallel.context_inner > 1 || layout.context_inner > 1)
    set("parallel.context_inner", layout.context_inner);
  if (spec.model.moe.experts > 0) {
    set("parallel.expert", layout.expert);
    set("parallel.expert_tensor", layout.expert_tensor);
    if (layout.expert_dispatch != spec.parallel.expert_dispatch ||
        layout.expert_dispatch != ExpertDispatch::kAuto)
      set("parallel.expert_dispatch", kDispatches.at(static_cast<size_t>(layout.expert_dispatch)));
  }
  set("parallel.pipeline", layout.pipeline);
  set("parallel.virtual_stages", layout.virtual_stages);
  set("parallel.schedule", kSchedules.at(static_cast<size_t>(layout.schedule)));
  if (layout.schedule == PipelineSchedule::kInterleaved) set("parallel.micro_batch_group", layout.pipeline);
  if (!spec.parallel.stage_layers.empty()) set("parallel.stage_layers", "");
  if (layout.fsdp || spec.parallel.fsdp) set("parallel.fsdp", layout.fsdp);
  set("train.micro_batch", layout.micro_batch);
  set("train.recompute", kRecomputation.at(static_cast<size_t>(layout.recompute)));
  if (layout.offload_optimizer || spec.optimizer.offload) set("optimizer.offload", layout.offload_optimizer);
  if (layout.offload_activations || spec.train.offload_activations)
    set("train.offload_activations", layout.offload_activations);
  return overrides;
}

}  // namespace mplan
