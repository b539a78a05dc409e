// An FP8 product sums along the rows of both operands. So the input's gradient needs the weight
// transposed, and the weight's gradient needs the input and the output's gradient transposed.

#include <array>
#include <bit>
#include <cstddef>
#include <optional>
#include <unordered_map>
#include <utility>

#include "compiler/ir/builder.h"
#include "compiler/passes/passes.h"
#include "schema/fp8_scale.h"
#include "schema/operands.h"

namespace mplan {
namespace {

// The rows of a layer in the table of scales.
enum class Role : uint8_t { kInput, kWeight, kGradient };
constexpr int64_t kRoles = 3;

// E4M3 reaches 448. E5M2 reaches 57,344, and can afford the headroom that gradients' spikes need.
constexpr float kForwardTarget = 448.0F / 2;
constexpr float kGradientTarget = 57344.0F / 16;

// Until a step has been measured: generous bounds, the gradient's for a loss that is not yet a mean.
constexpr float kFirstInputLevel = 200;
constexpr float kFirstWeightLevel = 10;
constexpr float kFirstGradientLevel = 64;

struct Layer {
  int64_t index = 0;
  TensorId weight = kNoTensor;
  TensorId kept = kNoTensor;  // Casts of the weight that serve a whole step.
  TensorId kept_transposed = kNoTensor;
};

// The embedding, the output head, routers and experts stay in bf16.
bool IsLinearLayer(const Weight& weight) {
  return !weight.is_vector && !weight.of_experts &&
         (weight.units == Units::kOutputs || weight.units == Units::kInputs);
}

Type Transposed(Type type) { return {type.dtype, type.cols, type.rows}; }

// By the weight's value and by its gradient.
using Layers = std::unordered_map<TensorId, Layer>;

class Quantizer {
 public:
  Quantizer(Module& module, Code& code, const Layers& layers, bool training)
      : b_(module, code), code_(code), layers_(layers), training_(training) {}

  void Rewrite(Instruction next) {
    const pb::Gemm& gemm = next.op.gemm();
    const auto found = layers_.find(IsWeightGradient(next.op) ? gemm.out() : gemm.b());
    if (found != layers_.end()) {
      name_ = next.op.name();
      b_.Enter(next.layer, next.phase);
      if (IsWeightGradient(next.op)) {
        OverTokens(*next.op.mutable_gemm(), found->second);
      } else {
        ForEachToken(*next.op.mutable_gemm(), found->second);
      }
      next.op.mutable_gemm()->set_transpose_a(false);
      next.op.mutable_gemm()->set_transpose_b(true);
    }
    code_.push_back(std::move(next));
  }

 private:
  void ForEachToken(pb::Gemm& gemm, const Layer& layer) {
    const bool forward = gemm.transpose_b();
    const Role role = forward ? Role::kInput : Role::kGradient;
    // Tokens that are gathered for this product are cast first, which halves the transfer.
    std::optional<Instruction> gather;
    if (!code_.empty() && code_.back().op.collective().out() == gemm.a() &&
        code_.back().op.collective().kind() == pb::Collective::ALL_GATHER) {
      gather = std::move(code_.back());
      code_.pop_back();
    }
    TensorId tokens = CastTokens(gather ? gather->op.collective().x() : gemm.a(), layer, role);
    gemm.set_b(forward ? CastWeight(layer) : CastTransposedWeight(layer));
    if (gather) {
      pb::Collective& collective = *gather->op.mutable_collective();
      b_.tensors().Retype(collective.out(), Narrowed(collective.out(), role));
      collective.set_x(std::exchange(tokens, collective.out()));
      code_.push_back(std::move(*gather));
    }
    gemm.set_a(casts_[gemm.a()] = tokens);
    gemm.set_a_unit(Unit(layer, role));
    gemm.set_b_unit(Unit(layer, Role::kWeight));
    // A gradient's terms differ too much in size for it.
    gemm.set_fast_sums(forward);
  }

  void OverTokens(pb::Gemm& gemm, const Layer& layer) {
    gemm.set_a(Transpose(casts_.at(gemm.a()), ".gradient_t"));
    gemm.set_b(Transpose(casts_.at(gemm.b()), ".input_t"));
    gemm.set_a_unit(Unit(layer, Role::kGradient));
    gemm.set_b_unit(Unit(layer, Role::kInput));
  }

  TensorId CastTokens(TensorId x, const Layer& layer, Role role) {
    b_.Named(name_ + (role == Role::kInput ? ".input" : ".gradient"));
    const TensorId out = b_.New(Narrowed(x, role));
    EmitCast(x, layer, role).set_out(out);
    return out;
  }

  TensorId CastWeight(const Layer& layer) {
    b_.Named(name_ + ".weight8");
    pb::Quantize& cast = EmitCast(layer.weight, layer, Role::kWeight);
    if (layer.kept == kNoTensor) {
      cast.set_out(b_.New(Narrowed(layer.weight, Role::kWeight)));
      b_.Last().transient = true;
    } else {
      cast.set_out(layer.kept);
      if (training_) cast.set_transposed(layer.kept_transposed);
      b_.Last().op.set_when(pb::Op::FIRST_MICRO_BATCH);
    }
    return cast.out();
  }

  TensorId CastTransposedWeight(const Layer& layer) {
    if (layer.kept != kNoTensor) return layer.kept_transposed;
    b_.Named(name_ + ".weight8_t");
    const TensorId transposed = b_.New(Transposed(Narrowed(layer.weight, Role::kWeight)));
    EmitCast(layer.weight, layer, Role::kWeight).set_transposed(transposed);
    return transposed;
  }

  // An evaluation measures nothing, so that it cannot change the run.
  pb::Quantize& EmitCast(TensorId x, const Layer& layer, Role role) {
    pb::Quantize& cast = *b_.Emit().mutable_quantize();
    cast.set_x(x);
    cast.set_unit(Unit(layer, role));
    if (training_) cast.set_maximum(Field(layer, role, offsetof(Fp8Scale, maximum)));
    return cast;
  }

  TensorId Transpose(TensorId x, const std::string& suffix) {
    pb::Transpose& op = *b_.Named(name_ + suffix).Emit().mutable_transpose();
    op.set_x(x);
    op.set_out(b_.New(Transposed(b_.TypeOf(x))));
    return op.out();
  }

  Type Narrowed(TensorId x, Role role) const {
    Type type = b_.TypeOf(x);
    type.dtype = role == Role::kGradient ? pb::E5M2 : pb::E4M3;
    return type;
  }

  TensorId Unit(const Layer& layer, Role role) { return Field(layer, role, offsetof(Fp8Scale, unit)); }

  TensorId Field(const Layer& layer, Role role, size_t offset) {
    Tensors& tensors = b_.tensors();
    const int64_t row = layer.index * kRoles + static_cast<int64_t>(role);
    return tensors.Columns(tensors.Rows(b_.module().fp8_scales, row, 1),
                           static_cast<int64_t>(offset / sizeof(float)), 1);
  }

  Builder b_;
  Code& code_;
  const Layers& layers_;
  bool training_;
  std::string name_;  // Of the product at hand.
  std::unordered_map<TensorId, TensorId> casts_;
};

// They are numbered as the model declares them, which no layout changes.
Layers FindLayers(Module& module) {
  Tensors& tensors = module.tensors;
  Layers layers;
  for (const Weight& weight : module.weights) {
    if (!IsLinearLayer(weight)) continue;
    Layer layer{.index = std::ssize(layers) / 2, .weight = weight.value};
    if (module.spec.train.keep_fp8_weights) {
      const std::string name = tensors.buffer(weight.value).name();
      const Type type = {pb::E4M3, tensors.TypeOf(weight.value).rows, tensors.TypeOf(weight.value).cols};
      layer.kept = tensors.New(name + "8", type, pb::Buffer::WEIGHT);
      layer.kept_transposed = tensors.New(name + "8_t", Transposed(type), pb::Buffer::WEIGHT);
    }
    layers[weight.value] = layers[weight.gradient] = layer;
  }
  return layers;
}

void DeclareScales(Module& module, int64_t layers) {
  module.fp8_scales =
      module.tensors.New("fp8_scales", {pb::F32, layers * kRoles, kFp8ScaleFloats}, pb::Buffer::STATE);
  const pb::Training& training = module.plan.training();
  const float tokens =
      static_cast<float>(training.phases(0).samples()) * static_cast<float>(training.seq_length());
  pb::Fill& fill = *Builder(module, module.setup).Named("fp8_scales").Emit().mutable_fill();
  fill.set_out(module.fp8_scales);
  for (const auto& [level, target] :
       {std::pair(kFirstInputLevel, kForwardTarget), std::pair(kFirstWeightLevel, kForwardTarget),
        std::pair(kFirstGradientLevel / tokens, kGradientTarget)}) {
    const Fp8Scale first{.unit = Fp8Unit(level, target), .target = target};
    for (const float value : std::bit_cast<std::array<float, kFp8ScaleFloats>>(first)) fill.add_values(value);
  }
}

}  // namespace

void QuantizeLinears(Module& module) {
  if (module.spec.train.precision != Precision::kFp8) return;
  const Layers layers = FindLayers(module);
  DeclareScales(module, std::ssize(layers) / 2);
  for (Stage& stage : module.stages) {
    for (Graph* graph : {&stage.training, &stage.evaluation}) {
      Code code;
      Quantizer quantizer(module, code, layers, graph == &stage.training);
      for (Instruction& instruction : graph->code) quantizer.Rewrite(std::move(instruction));
      graph->code = std::move(code);
    }
  }
}

}  // namespace mplan
