#include "compiler/passes/precision/caster.h"

#include <array>
#include <bit>
#include <cstddef>
#include <unordered_set>
#include <utility>

#include "compiler/config/fp8_experts.h"
#include "compiler/ops/ops.h"
#include "compiler/passes/passes.h"
#include "schema/fp8_blocks.h"
#include "schema/fp8_scale.h"
#include "schema/state.h"

namespace mplan {
namespace {

constexpr int64_t kRoles = 3;

// E4M3 reaches 448. E5M2 reaches 57,344, and can afford the headroom that gradients' spikes need.
constexpr float kForwardTarget = 448.0F / 2;
constexpr float kGradientTarget = 57344.0F / 16;

// Until a step has been measured: generous bounds, the gradient's for a loss that is not yet a mean.
constexpr float kFirstInputAmax = 200;
constexpr float kFirstWeightAmax = 10;
constexpr float kFirstGradientAmax = 64;

void DeclareDelayedScales(Module& module, int64_t layers) {
  const Type type = {pb::F32, layers * kRoles, kFp8ScaleFloats};
  const TensorId scales =
      module.AddState(kFp8Scales, module.tensors.New("fp8_scales", type, pb::Buffer::STATE));
  const pb::Training& training = module.plan.training();
  const float tokens =
      static_cast<float>(training.phases(0).samples()) * static_cast<float>(training.seq_length());
  pb::Fill& fill = *Builder(module, module.setup).Named("fp8_scales").Emit().mutable_fill();
  fill.set_out(scales);
  for (const auto& [amax, target] :
       {std::pair(kFirstInputAmax, kForwardTarget), std::pair(kFirstWeightAmax, kForwardTarget),
        std::pair(kFirstGradientAmax / tokens, kGradientTarget)}) {
    const Fp8Scale first{.scale = Fp8ScaleFor(amax, target), .target = target};
    for (const float value : std::bit_cast<std::array<float, kFp8ScaleFloats>>(first)) fill.add_values(value);
  }

  // With the amax values of all ranks, no layout changes a scale, and any rank can save them all.
  Builder b(module, module.end_of_step);
  if (b.Members(pb::WORLD) > 1) {
    CommunicateInto(b.Named("fp8 amax"), pb::Collective::ALL_REDUCE, pb::WORLD, scales, scales)
        .mutable_collective()
        ->set_takes_maximum(true);
  }
  b.Named("fp8 scales").Emit().mutable_update_scales()->set_scales(scales);
}

TensorId ScaleField(Module& module, const Fp8Layer& layer, Fp8Role role, size_t offset) {
  const int64_t row = layer.index * kRoles + static_cast<int64_t>(role);
  return module.tensors.Columns(module.tensors.Rows(module.State(kFp8Scales), row, 1),
                                static_cast<int64_t>(offset / sizeof(float)), 1);
}

bool HasBlocks(const Module& module) { return module.spec.train.fp8_recipe == Fp8Recipe::kBlockwise; }

// A cast of x, and with blocks its scales.
TensorId NewCast(Module& module, const std::string& name, TensorId x, const Fp8Layer& layer, Fp8Role role,
                 pb::Buffer::Kind kind = pb::Buffer::ACTIVATION) {
  Type type = module.tensors.TypeOf(x);
  if (HasBlocks(module)) {
    const bool is_weight = role == Fp8Role::kWeight;
    const Sides sides = CastLayout{type.rows, type.cols, 0, is_weight ? layer.matrices : 0}.Scales();
    type.scale = module.tensors.New(name + ".scales",
                                    {.dtype = pb::F32,
                                     .rows = sides.rows,
                                     .cols = sides.cols,
                                     .sharding = is_weight ? Sharding() : type.sharding.OfTokens(),
                                     .dispatched = type.dispatched},
                                    kind);
  } else {
    type.scale = ScaleField(module, layer, role, offsetof(Fp8Scale, scale));
  }
  type.dtype = role == Fp8Role::kGradient && !HasBlocks(module) ? pb::E5M2 : pb::E4M3;
  return module.tensors.New(name, type, kind);
}

TensorId NewTranspose(Module& module, const std::string& name, const Type& cast, int64_t matrices,
                      pb::Buffer::Kind kind = pb::Buffer::ACTIVATION) {
  const int64_t groups = cast.offsets != kNoTensor ? module.tensors.TypeOf(cast.offsets).cols - 1 : 0;
  const CastLayout layout = {cast.rows, cast.cols, groups, matrices};
  const auto type = [&cast](pb::DType dtype, Sides sides, TensorId scale) {
    return Type{.dtype = dtype,
                .rows = sides.rows,
                .cols = sides.cols,
                .scale = scale,
                .dispatched = cast.dispatched};
  };
  const TensorId scale =
      HasBlocks(module)
          ? module.tensors.New(name + ".scales", type(pb::F32, layout.TransposedScales(), kNoTensor), kind)
          : cast.scale;
  return module.tensors.New(name, type(cast.dtype, layout.Transposed(), scale), kind);
}

// The transpose of a weight's cast, without that cast.
TensorId NewTransposedWeight(Module& module, const std::string& name, const Fp8Layer& layer,
                             pb::Buffer::Kind kind = pb::Buffer::ACTIVATION) {
  Type cast = module.tensors.TypeOf(layer.weight);
  cast.dtype = pb::E4M3;
  if (!HasBlocks(module)) cast.scale = ScaleField(module, layer, Fp8Role::kWeight, offsetof(Fp8Scale, scale));
  return NewTranspose(module, name, cast, layer.matrices, kind);
}

bool ComputesInFp8(const Spec& spec, Weight::Role role) {
  if (role == Weight::Role::kHead) return spec.train.fp8_head;
  return role == Weight::Role::kExperts ? HasFp8Experts(spec) : role == Weight::Role::kLinear;
}

// The weights with rows in the table of scales, in an order that no layout changes. Experts in bf16 have rows
// too if the head follows them, as the layout decides their precision.
std::vector<const Weight*> NumberedWeights(const Module& module) {
  std::vector<Weight::Role> roles = {Weight::Role::kLinear, Weight::Role::kExperts, Weight::Role::kHead};
  while (!ComputesInFp8(module.spec, roles.back())) roles.pop_back();
  std::vector<const Weight*> weights;
  for (const Weight::Role role : roles) {
    for (const Weight& weight : module.weights) {
      if (weight.role == role) weights.push_back(&weight);
    }
  }
  return weights;
}

// Only an input's gradient needs a weight transposed, and none is found below the first weight that trains.
std::unordered_set<TensorId> TransposedWeights(const Module& module) {
  std::unordered_set<TensorId> weights;
  for (const Stage& stage : module.stages) {
    for (const Instruction& next : stage.training.code) {
      if (next.op.has_gemm() && !next.op.gemm().transpose_b()) weights.insert(next.op.gemm().b());
      if (next.op.grouped_gemm().backward()) weights.insert(next.op.grouped_gemm().matrices());
    }
  }
  return weights;
}

}  // namespace

// The embedding and routers stay in bf16.
Fp8Layers DeclareFp8Layers(Module& module) {
  const std::vector<const Weight*> weights = NumberedWeights(module);
  const std::unordered_set<TensorId> transposed = TransposedWeights(module);
  if (!HasBlocks(module)) DeclareDelayedScales(module, std::ssize(weights));
  Fp8Layers layers;
  for (int64_t index = 0; const Weight* weight : weights) {
    Fp8Layer layer = {.index = index++, .weight = weight->value, .matrices = HasBlocks(module) ? 1 : 0};
    if (!ComputesInFp8(module.spec, weight->role)) continue;
    if (weight->role == Weight::Role::kExperts)
      layer.matrices = module.plan.training().routing().experts() / GroupSize(module.plan, pb::EXPERT);
    if (KeepsFp8Weights(module.spec)) {
      const std::string name = module.tensors.buffer(weight->value).name();
      layer.kept = NewCast(module, name + "8", weight->value, layer, Fp8Role::kWeight, pb::Buffer::WEIGHT);
      if (!module.recompute.fp8_transposes && transposed.contains(weight->value))
        layer.kept_transposed = NewTransposedWeight(module, name + "8_t", layer, pb::Buffer::WEIGHT);
    }
    layers[weight->value] = layers[weight->gradient] = layer;
  }
  return layers;
}

bool Caster::IsBlockwise() const { return HasBlocks(b_.module()); }

TensorId Caster::Tokens(TensorId x, const Fp8Layer& layer, Fp8Role role) {
  b_.Named(name_ + (role == Fp8Role::kInput ? ".input" : ".gradient"));
  const TensorId out = NewCast(b_.module(), b_.name(), x, layer, role);
  pb::Quantize& cast = Emit(x, out, layer, role);
  cast.set_out(out);
  cast.set_offsets(b_.TypeOf(x).offsets);
  if (IsBlockwise()) cast.set_out_scales(b_.TypeOf(out).scale);
  return out;
}

TensorId Caster::Weight(const Fp8Layer& layer) {
  b_.Named(name_ + ".weight8");
  const bool keeps = layer.kept != kNoTensor;
  const TensorId out =
      keeps ? layer.kept : NewCast(b_.module(), b_.name(), layer.weight, layer, Fp8Role::kWeight);
  pb::Quantize& cast = Emit(layer.weight, out, layer, Fp8Role::kWeight);
  cast.set_out(out);
  if (IsBlockwise()) cast.set_out_scales(b_.TypeOf(out).scale);
  if (training_ && layer.kept_transposed != kNoTensor) {
    cast.set_transposed(layer.kept_transposed);
    if (IsBlockwise()) cast.set_transposed_scales(b_.TypeOf(layer.kept_transposed).scale);
  }
  if (keeps) b_.Last().op.set_when(pb::Op::FIRST_MICRO_BATCH);
  b_.Last().rematerialize = !keeps;
  return out;
}

TensorId Caster::TransposedWeight(const Fp8Layer& layer) {
  if (layer.kept_transposed != kNoTensor) return layer.kept_transposed;
  if (layer.kept != kNoTensor) return Transpose(layer.kept, ".weight8_t", kNoTensor, layer.matrices);
  const TensorId out = NewTransposedWeight(b_.module(), b_.Named(name_ + ".weight8_t").name(), layer);
  pb::Quantize& cast = Emit(layer.weight, out, layer, Fp8Role::kWeight);
  cast.set_transposed(out);
  if (IsBlockwise()) cast.set_transposed_scales(b_.TypeOf(out).scale);
  return out;
}

TensorId Caster::Transpose(TensorId x, const std::string& suffix, TensorId tokens, int64_t matrices) {
  Type source = b_.TypeOf(x);
  if (tokens != kNoTensor) {
    source.rows = b_.TypeOf(tokens).rows;
    source.offsets = b_.TypeOf(tokens).offsets;
  }
  pb::Transpose& op = *b_.Named(name_ + suffix).Emit().mutable_transpose();
  op.set_x(x);
  op.set_tokens(tokens);
  op.set_offsets(source.offsets);
  op.set_matrices(matrices);
  op.set_out(NewTranspose(b_.module(), b_.name(), source, matrices));
  if (IsBlockwise()) {
    op.set_x_scales(source.scale);
    op.set_out_scales(b_.TypeOf(op.out()).scale);
  }
  return op.out();
}

// An evaluation measures nothing, so that it cannot change the run.
pb::Quantize& Caster::Emit(TensorId x, TensorId result, const Fp8Layer& layer, Fp8Role role) {
  pb::Quantize& cast = *b_.Emit().mutable_quantize();
  cast.set_x(x);
  if (role == Fp8Role::kWeight) cast.set_matrices(layer.matrices);
  if (IsBlockwise()) return cast;
  cast.set_scale(b_.TypeOf(result).scale);
  if (training_) cast.set_amax(ScaleField(b_.module(), layer, role, offsetof(Fp8Scale, amax)));
  return cast;
}

}  // namespace mplan
