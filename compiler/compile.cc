#include "compiler/compile.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <stdexcept>
#include <tuple>

#include "compiler/cost/memory.h"
#include "compiler/cost/network.h"
#include "compiler/cost/time.h"
#include "compiler/ir/check.h"
#include "compiler/ir/flops.h"
#include "compiler/ir/print.h"
#include "compiler/passes/passes.h"
#include "support/units.h"

namespace mplan {
namespace {

struct Pass {
  std::string_view name;
  std::function<void(Module&)> run;
};

// A token uses `top_k` of a layer's experts.
int64_t ActiveParameters(const Module& module) {
  int64_t count = 0;
  for (const Weight& weight : module.weights) {
    const int64_t elements = weight.gradient_free ? 0 : Elements(module.tensors.tensor(weight.value));
    count +=
        weight.experts > 0 ? elements / weight.experts * module.plan.training().routing().top_k() : elements;
  }
  return count;
}

void BuildModel(Module& module, const Recipe& recipe) {
  recipe.model(module);
  TreatWeights(module);
  module.flops = CountFlops(module);
  module.plan.mutable_training()->set_flops_per_token(module.flops.Total());
  module.plan.mutable_training()->set_active_parameters(ActiveParameters(module));
}

std::vector<Pass> Passes(const Recipe& recipe) {
  return {
      {"model", [recipe](Module& module) { BuildModel(module, recipe); }},
      {"place", PlaceRanks},
      // Before differentiation, which then derives the backward collectives.
      {"shard", Shard},
      {"stages", CutStages},
      {"differentiate", Differentiate},
      // Before any op of the backward pass has an effect beside its gradients, as FP8's casts do.
      {"freeze", DropFrozenGradients},
      // While the output layer's GEMMs are still plain.
      {"loss", ChunkLosses},
      // Before recomputation, which keeps or repeats a whole tensor with all its views.
      {"splits", LowerSplits},
      // Before the casts, which then take each token once.
      {"gather", GatherInGemms},
      // Before recomputation, so that the backward pass keeps or repeats the casts and not their inputs.
      {"quantize", QuantizeLinears},
      // Before fusion, so that an op can be repeated without its neighbours.
      {"recompute", RecomputeActivations},
      // After recomputation, which needs one maker for each value.
      {"concats", LowerConcats},
      {"fuse", Fuse},
      {"casts", FuseCasts},
      // Once it is known what the forward pass keeps.
      {"defer", DeferWeightGradients},
      {"overlap", OverlapTransfers},
      // After the overlap, which needs the GEMMs that it cuts to stay where they are.
      {"activations", FuseActivations},
      // After the fusions, which need their ops side by side.
      {"exchanges", OverlapExchanges},
      // After all that shapes the arithmetic, so that a tap changes none of it and is never repeated.
      {"taps", AddTaps},
      // Once it is settled which op reads what, and when.
      {"offload", OffloadActivations},
      // Once no op moves any more, as a bucket is reduced right after its last gradient.
      {"optimizer", [recipe](Module& module) { AddOptimizer(module, recipe.groups(module)); }},
      {"schedule", SchedulePipeline},
      // Before memory, as a buffer that a side stream uses lives until that stream is awaited.
      {"streams", InsertWaits},
      {"weave", WeavePasses},
      {"memory", AssignMemory},
  };
}

// Without `last`, all of them.
Module RunPasses(const Config& config, const Recipe& recipe, RecomputePolicy recompute,
                 std::string_view last = "") {
  Module module{.spec = config.spec, .recompute = recompute, .plan = config.settings};
  for (const Pass& pass : Passes(recipe)) {
    try {
      pass.run(module);
      if (recipe.checks_passes && module.plan.programs().empty()) CheckModule(module);
    } catch (const std::logic_error& error) {
      throw std::logic_error(fmt::format("in pass `{}`, {}", pass.name, error.what()));
    }
    if (pass.name == last) break;
  }
  module.plan.set_device_bytes(static_cast<uint64_t>(config.spec.cluster.gpu_memory_gib * kGiB));
  if (last.empty()) module.plan.set_reserve_bytes(ReserveBytes(module.plan));
  return module;
}

// The least that fits with the margin, or everything if nothing does.
RecomputePolicy LeastRecomputation(const Config& config, const Recipe& recipe) {
  const auto fits = [&](RecomputePolicy policy) {
    return FitsWithMargin(RunPasses(config, recipe, policy).plan);
  };
  const Module unchanged = RunPasses(config, recipe, {});
  if (FitsWithMargin(unchanged.plan)) return {};
  int64_t too_few = -1;
  const int64_t longest_stage = std::ranges::max_element(unchanged.stages, {}, &Stage::layers)->layers;
  int64_t enough = longest_stage + 1;
  while (enough - too_few > 1) {
    const int64_t layers = (too_few + enough) / 2;
    (fits({.cheap_ops = true, .whole_layers = layers}) ? enough : too_few) = layers;
  }
  return {.cheap_ops = true, .whole_layers = enough > longest_stage ? config.spec.model.layers : enough};
}

// Infinite if it does not fit.
double SecondsIfItFits(const pb::Plan& plan) {
  return FitsWithMargin(plan) ? Predict(plan, DataSheetOf(plan)).step.seconds
                              : std::numeric_limits<double>::infinity();
}

// The least recomputation need not be the fastest. Transposing the FP8 weights in each micro-batch may cost
// less than a whole layer, and copies to the host more than computing their values again.
RecomputePolicy FastestRecomputation(const Config& config, const Recipe& recipe) {
  std::vector<RecomputePolicy> policies = {LeastRecomputation(config, recipe)};
  if (policies.front().whole_layers > 0 && KeepsFp8Weights(config.spec))
    policies.push_back({.cheap_ops = true, .fp8_transposes = true});
  if (config.spec.train.offload_activations) {
    if (!policies.front().cheap_ops) policies.push_back({.cheap_ops = true});
    policies.push_back({.whole_layers = config.spec.model.layers});
  }
  if (policies.size() == 1) return policies.front();
  std::vector<double> seconds;
  seconds.reserve(policies.size());
  for (const RecomputePolicy policy : policies)
    seconds.push_back(SecondsIfItFits(RunPasses(config, recipe, policy).plan));
  return policies[std::ranges::min_element(seconds) - seconds.begin()];
}

RecomputePolicy PolicyOf(const Config& config, const Recipe& recipe) {
  const Recompute choice = config.spec.train.recompute;
  if (choice == Recompute::kAuto) return FastestRecomputation(config, recipe);
  return {.cheap_ops = choice == Recompute::kSelective,
          .whole_layers = choice == Recompute::kFull ? config.spec.model.layers : 0};
}

std::string Describe(RecomputePolicy policy, const ModelSpec& model) {
  if (policy.whole_layers == model.layers) return "full";
  if (policy.whole_layers > 0)
    return "selective, and full in each stage's first " + std::to_string(policy.whole_layers) + " layers";
  if (policy.fp8_transposes) return "selective, and the FP8 weights' transposes";
  return policy.cheap_ops ? "selective" : "none";
}

pb::Plan CompileAsSet(const Config& config, const Recipe& recipe) {
  Module module = RunPasses(config, recipe, PolicyOf(config, recipe));
  module.plan.mutable_training()->set_recomputation(Describe(module.recompute, config.spec.model));
  return std::move(module.plan);
}

// Megatron-LM's published runs all have an all-to-all.
std::vector<ExpertDispatch> DispatchesToTry(const Config& config) {
  const ParallelSpec& parallel = config.spec.parallel;
  if (config.spec.model.moe.experts == 0 || parallel.expert * parallel.expert_tensor == 1)
    return {ExpertDispatch::kAllToAll};
  if (parallel.expert_dispatch != ExpertDispatch::kAuto) return {parallel.expert_dispatch};
  if (config.settings.target().kernels() == pb::Target::MEGATRON) return {ExpertDispatch::kAllToAll};
  std::vector dispatches = {ExpertDispatch::kAllGather, ExpertDispatch::kAllToAll};
  const TrainSpec& train = config.spec.train;
  if (!parallel.DefersWeightGradients() && train.global_batch > train.micro_batch * parallel.data)
    dispatches.push_back(ExpertDispatch::kOverlapped);
  return dispatches;
}

// The fastest plan that fits, or else the smallest. Leaves its dispatch in the config.
pb::Plan CompileBestDispatch(Config& config, const Recipe& recipe) {
  const std::vector<ExpertDispatch> dispatches = DispatchesToTry(config);
  // The dispatches round differently, and hooks must change no result.
  if (dispatches.size() > 1 && config.settings.has_capture()) {
    Config bare = config;
    bare.settings.clear_capture();
    CompileBestDispatch(bare, recipe);
    config.spec.parallel.expert_dispatch = bare.spec.parallel.expert_dispatch;
    return CompileAsSet(config, recipe);
  }
  pb::Plan best;
  std::tuple<double, int64_t, ExpertDispatch> least = {
      std::numeric_limits<double>::infinity(), INT64_MAX, {}};
  for (const ExpertDispatch dispatch : dispatches) {
    config.spec.parallel.expert_dispatch = dispatch;
    pb::Plan plan = CompileAsSet(config, recipe);
    if (dispatches.size() == 1) return plan;
    if (const std::tuple cost(SecondsIfItFits(plan), NeededBytes(plan), dispatch); cost < least) {
      least = cost;
      best = std::move(plan);
    }
  }
  config.spec.parallel.expert_dispatch = std::get<ExpertDispatch>(least);
  return best;
}

}  // namespace

pb::Plan Compile(Config config, const Recipe& recipe) {
  pb::Plan plan = CompileBestDispatch(config, recipe);
  ExpectLinkSpeeds(plan, HardwareOf(config.spec.cluster));
  return plan;
}

std::vector<std::string> PassNames() {
  std::vector<std::string> names;
  for (const Pass& pass : Passes({})) names.emplace_back(pass.name);
  return names;
}

std::string PrintAfter(Config config, std::string_view pass) {
  CompileBestDispatch(config, {});
  return Print(RunPasses(config, {.checks_passes = true}, PolicyOf(config, {}), pass));
}

}  // namespace mplan
