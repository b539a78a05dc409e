// FP8 with delayed scaling. An FP8 GEMM sums along the rows of both operands. So the input's gradient needs
// the weight transposed, and the weight's gradient needs the input and the output's gradient transposed.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <map>
#include <unordered_map>
#include <utility>

#include "compiler/ir/uses.h"
#include "compiler/ops/ops.h"
#include "compiler/passes/passes.h"
#include "schema/fp8_scale.h"
#include "schema/state.h"

namespace mplan {
namespace {

// The rows of a layer in the table of scales.
enum class Role : uint8_t { kInput, kWeight, kGradient };
constexpr int64_t kRoles = 3;

// E4M3 reaches 448. E5M2 reaches 57,344, and can afford the headroom that gradients' spikes need.
constexpr float kForwardTarget = 448.0F / 2;
constexpr float kGradientTarget = 57344.0F / 16;

// Until a step has been measured: generous bounds, the gradient's for a loss that is not yet a mean.
constexpr float kFirstInputAmax = 200;
constexpr float kFirstWeightAmax = 10;
constexpr float kFirstGradientAmax = 64;

struct Layer {
  int64_t index = 0;
  TensorId weight = kNoTensor;
  TensorId kept = kNoTensor;  // Casts of the weight that serve a whole step.
  TensorId kept_transposed = kNoTensor;
};

// By the weight's value and by its gradient.
using Layers = std::unordered_map<TensorId, Layer>;

TensorId ScaleField(Module& module, const Layer& layer, Role role, size_t offset) {
  const int64_t row = layer.index * kRoles + static_cast<int64_t>(role);
  return module.tensors.Columns(module.tensors.Rows(module.State(kFp8Scales), row, 1),
                                static_cast<int64_t>(offset / sizeof(float)), 1);
}

Type Narrowed(Module& module, TensorId x, const Layer& layer, Role role) {
  Type type = module.tensors.TypeOf(x);
  type.dtype = role == Role::kGradient ? pb::E5M2 : pb::E4M3;
  type.scale = ScaleField(module, layer, role, offsetof(Fp8Scale, scale));
  return type;
}

Type Transposed(const Type& type) {
  return {.dtype = type.dtype, .rows = type.cols, .cols = type.rows, .scale = type.scale};
}

class Quantizer {
 public:
  Quantizer(Module& module, const Layers& layers, bool training)
      : b_(module, code_), layers_(layers), training_(training) {}

  void Rewrite(Graph& graph) && {
    for (const Instruction& next : graph.code) NoteReads(next.op);
    for (Instruction& next : graph.code) Rewrite(std::move(next));
    graph.code = std::move(code_);
  }

 private:
  // Null unless the op is a GEMM of an FP8 layer.
  const Layer* LayerOf(const pb::Op& op) const {
    if (!op.has_gemm()) return nullptr;
    auto found = layers_.find(op.gemm().b());
    if (found == layers_.end()) found = layers_.find(op.gemm().out());
    return found != layers_.end() ? &found->second : nullptr;
  }

  void NoteReads(const pb::Op& op) {
    const Layer* layer = LayerOf(op);
    const TensorId reader = layer != nullptr ? layer->weight : kNoTensor;
    for (const Operand& operand : Operands(op)) {
      if (!operand.reads) continue;
      TensorId& only = only_readers_.try_emplace(operand.tensor, reader).first->second;
      if (only != reader) only = kNoTensor;
    }
  }

  // Tokens that are gathered for one layer alone are cast first, which halves the transfer.
  bool GathersForOneLayer(const pb::Op& op) {
    return op.has_collective() && op.collective().kind() == pb::Collective::ALL_GATHER &&
           only_readers_[op.collective().out()] != kNoTensor;
  }

  void Rewrite(Instruction next) {
    if (GathersForOneLayer(next.op)) {
      const TensorId gathered = next.op.collective().out();
      gathers_.emplace(gathered, std::move(next));
      return;
    }
    if (const Layer* layer = LayerOf(next.op)) {
      name_ = next.op.name();
      b_.Enter(next.layer, next.phase);
      pb::Gemm& gemm = *next.op.mutable_gemm();
      if (gemm.b() == layer->weight) {
        ForEachToken(gemm, *layer);
      } else {
        gemm.set_a(Transpose(GradientCast(gemm.a(), *layer), ".gradient_t"));
        gemm.set_b(Transpose(casts_.at({gemm.b(), layer->index}), ".input_t"));
      }
      gemm.set_a_scale(b_.TypeOf(gemm.a()).scale);
      gemm.set_b_scale(b_.TypeOf(gemm.b()).scale);
      gemm.set_transpose_a(false);
      gemm.set_transpose_b(true);
    }
    code_.push_back(std::move(next));
  }

  void ForEachToken(pb::Gemm& gemm, const Layer& layer) {
    const bool forward = gemm.transpose_b();
    auto gather = gathers_.extract(gemm.a());
    const TensorId tokens = CastTokens(gather ? gather.mapped().op.collective().x() : gemm.a(), layer,
                                       forward ? Role::kInput : Role::kGradient);
    gemm.set_b(forward ? CastWeight(layer) : CastTransposedWeight(layer));
    gemm.set_a(casts_[{gemm.a(), layer.index}] =
                   gather ? Gather(std::move(gather.mapped()), tokens) : tokens);
    // A gradient's terms differ too much in size for it.
    gemm.set_fast_accumulation(forward);
  }

  // The input's gradient has made it, unless all earlier weights are frozen.
  TensorId GradientCast(TensorId gradient, const Layer& layer) {
    if (const auto found = casts_.find({gradient, layer.index}); found != casts_.end()) return found->second;
    auto gather = gathers_.extract(gradient);
    const TensorId tokens =
        CastTokens(gather ? gather.mapped().op.collective().x() : gradient, layer, Role::kGradient);
    return gather ? Gather(std::move(gather.mapped()), tokens) : tokens;
  }

  TensorId Gather(Instruction gather, TensorId cast) {
    pb::Collective& op = *gather.op.mutable_collective();
    const TensorId out = op.out();
    Type gathered = b_.TypeOf(out);
    gathered.dtype = b_.TypeOf(cast).dtype;
    gathered.scale = b_.TypeOf(cast).scale;
    b_.tensors().Retype(out, gathered);
    op.set_x(cast);
    code_.push_back(std::move(gather));
    return out;
  }

  TensorId CastTokens(TensorId x, const Layer& layer, Role role) {
    b_.Named(name_ + (role == Role::kInput ? ".input" : ".gradient"));
    const TensorId out = b_.New(Narrowed(b_.module(), x, layer, role));
    EmitCast(x, out, layer, role).set_out(out);
    return out;
  }

  TensorId CastWeight(const Layer& layer) {
    b_.Named(name_ + ".weight8");
    const bool keeps = layer.kept != kNoTensor;
    const TensorId out =
        keeps ? layer.kept : b_.New(Narrowed(b_.module(), layer.weight, layer, Role::kWeight));
    pb::Quantize& cast = EmitCast(layer.weight, out, layer, Role::kWeight);
    cast.set_out(out);
    if (keeps && training_) cast.set_transposed(layer.kept_transposed);
    if (keeps) b_.Last().op.set_when(pb::Op::FIRST_MICRO_BATCH);
    b_.Last().rematerialize = !keeps;
    return out;
  }

  TensorId CastTransposedWeight(const Layer& layer) {
    if (layer.kept_transposed != kNoTensor) return layer.kept_transposed;
    if (layer.kept != kNoTensor) return Transpose(layer.kept, ".weight8_t");
    b_.Named(name_ + ".weight8_t");
    const TensorId transposed = b_.New(Transposed(Narrowed(b_.module(), layer.weight, layer, Role::kWeight)));
    EmitCast(layer.weight, transposed, layer, Role::kWeight).set_transposed(transposed);
    return transposed;
  }

  // An evaluation measures nothing, so that it cannot change the run.
  pb::Quantize& EmitCast(TensorId x, TensorId result, const Layer& layer, Role role) {
    pb::Quantize& cast = *b_.Emit().mutable_quantize();
    cast.set_x(x);
    cast.set_scale(b_.TypeOf(result).scale);
    if (training_) cast.set_amax(ScaleField(b_.module(), layer, role, offsetof(Fp8Scale, amax)));
    return cast;
  }

  TensorId Transpose(TensorId x, const std::string& suffix) {
    pb::Transpose& op = *b_.Named(name_ + suffix).Emit().mutable_transpose();
    op.set_x(x);
    op.set_out(b_.New(Transposed(b_.TypeOf(x))));
    return op.out();
  }

  Code code_;
  Builder b_;
  const Layers& layers_;
  bool training_;
  std::string name_;  // Of the GEMM at hand.
  // For a value that one FP8 layer alone reads, that layer's weight.
  std::unordered_map<TensorId, TensorId> only_readers_;
  std::unordered_map<TensorId, Instruction> gathers_;  // By their results, until their GEMM comes.
  // By value and layer, since each layer has its own scales.
  std::map<std::pair<TensorId, int64_t>, TensorId> casts_;
};

// The embedding, the output head, routers and experts stay in bf16.
bool IsInFp8(const Weight& weight) { return weight.role == Weight::Role::kLinear; }

// They are numbered as the model declares them, which no layout changes.
Layers FindLayers(Module& module) {
  Tensors& tensors = module.tensors;
  Layers layers;
  for (const Weight& weight : module.weights) {
    if (!IsInFp8(weight)) continue;
    Layer layer{.index = std::ssize(layers) / 2, .weight = weight.value};
    if (KeepsFp8Weights(module.spec)) {
      const std::string name = tensors.buffer(weight.value).name();
      const Type type = Narrowed(module, weight.value, layer, Role::kWeight);
      layer.kept = tensors.New(name + "8", type, pb::Buffer::WEIGHT);
      if (!module.recompute.fp8_transposes)
        layer.kept_transposed = tensors.New(name + "8_t", Transposed(type), pb::Buffer::WEIGHT);
    }
    layers[weight.value] = layers[weight.gradient] = layer;
  }
  return layers;
}

void DeclareScales(Module& module) {
  const Type type = {pb::F32, std::ranges::count_if(module.weights, IsInFp8) * kRoles, kFp8ScaleFloats};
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

}  // namespace

void QuantizeLinears(Module& module) {
  if (module.spec.train.precision != Precision::kFp8) return;
  DeclareScales(module);
  const Layers layers = FindLayers(module);
  for (Stage& stage : module.stages) {
    Quantizer(module, layers, /*training=*/true).Rewrite(stage.training);
    Quantizer(module, layers, /*training=*/false).Rewrite(stage.evaluation);
  }
}

}  // namespace mplan
