#include "compiler/compile.h"

#include <algorithm>
#include <array>

#include "compiler/cost/memory.h"
#include "compiler/cost/network.h"
#include "compiler/ir/print.h"
#include "compiler/model/decoder.h"
#include "compiler/passes/passes.h"
#include "compiler/pipeline/stage_layers.h"
#include "schema/units.h"

namespace mplan {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(Module&);
};

constexpr std::array kPasses = {
    Pass{"model", BuildDecoder},
    Pass{"place", PlaceRanks},
    // Before differentiation, which then derives the backward collectives.
    Pass{"shard", Shard},
    Pass{"stages", CutStages},
    Pass{"differentiate", Differentiate},
    // Before recomputation, so that the backward pass keeps or repeats the casts and not their inputs.
    Pass{"quantize", QuantizeLinears},
    // Before fusion, so that an op can be repeated without its neighbours.
    Pass{"recompute", RecomputeActivations},
    Pass{"fuse", Fuse},
    Pass{"casts", FuseCasts},
    Pass{"overlap", OverlapTensorTransfers},
    // After the overlap, which needs the products that it cuts to stay where they are.
    Pass{"activations", FuseActivations},
    // After all that shapes the arithmetic, so that a tap changes none of it and is never repeated.
    Pass{"taps", AddTaps},
    Pass{"schedule", SchedulePipeline},
    Pass{"optimizer", AddOptimizer},
    // Before memory, as a buffer that a side stream uses lives until that stream is awaited.
    Pass{"streams", InsertWaits},
    Pass{"memory", AssignMemory},
};

Module RunPasses(const Config& config, RecomputePolicy recompute,
                 std::string_view last = kPasses.back().name) {
  Module module{.spec = config.spec, .recompute = recompute, .plan = config.settings};
  for (const Pass& pass : kPasses) {
    pass.run(module);
    if (pass.name == last) break;
  }
  module.plan.set_device_bytes(static_cast<uint64_t>(config.spec.cluster.gpu_memory_gib * kGiB));
  if (last == kPasses.back().name) module.plan.set_reserve_bytes(ReserveBytes(module.plan));
  return module;
}

// The least that fits with the margin, or everything if nothing does.
RecomputePolicy LeastRecomputation(const Config& config) {
  const auto fits = [&config](RecomputePolicy policy) {
    return FitsWithMargin(RunPasses(config, policy).plan);
  };
  if (fits({})) return {};
  int64_t too_few = -1;
  const int64_t longest_stage = std::ranges::max(StageLayers(config.spec));
  int64_t enough = longest_stage + 1;
  while (enough - too_few > 1) {
    const int64_t layers = (too_few + enough) / 2;
    (fits({.cheap_ops = true, .whole_layers = layers}) ? enough : too_few) = layers;
  }
  return {.cheap_ops = true, .whole_layers = enough > longest_stage ? config.spec.model.layers : enough};
}

RecomputePolicy PolicyOf(const Config& config) {
  const Recompute choice = config.spec.train.recompute;
  if (choice == Recompute::kAuto) return LeastRecomputation(config);
  return {.cheap_ops = choice == Recompute::kSelective,
          .whole_layers = choice == Recompute::kFull ? config.spec.model.layers : 0};
}

std::string Describe(RecomputePolicy policy, const ModelSpec& model) {
  if (policy.whole_layers == model.layers) return "full";
  if (policy.whole_layers > 0)
    return "selective, and full in each stage's first " + std::to_string(policy.whole_layers) + " layers";
  return policy.cheap_ops ? "selective" : "none";
}

}  // namespace

pb::Plan Compile(const Config& config) {
  Module module = RunPasses(config, PolicyOf(config));
  module.plan.mutable_training()->set_recomputation(Describe(module.recompute, config.spec.model));
  ExpectBandwidths(module.plan, HardwareOf(config.spec.cluster));
  return std::move(module.plan);
}

std::vector<std::string> PassNames() {
  std::vector<std::string> names;
  names.reserve(kPasses.size());
  for (const Pass& pass : kPasses) names.emplace_back(pass.name);
  return names;
}

std::string PrintAfter(const Config& config, std::string_view pass) {
  return Print(RunPasses(config, PolicyOf(config), pass));
}

}  // namespace mplan
