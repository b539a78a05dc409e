// An FP8 GEMM sums along the rows of both operands. So the input's gradient needs the weight transposed, and
// the weight's gradient needs the input and the output's gradient transposed.

#include <functional>
#include <map>
#include <unordered_map>
#include <utility>

#include "compiler/ir/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/precision/caster.h"
#include "schema/visit.h"

namespace mplan {
namespace {

// The weight, or its gradient, whose layer reads that operand of the op. Any other tensor will do for none.
TensorId WeightFor(const google::protobuf::Message& /*op*/, TensorId /*operand*/) { return kNoTensor; }
TensorId WeightFor(const pb::Gemm& op, TensorId /*operand*/) { return op.transpose_a() ? op.out() : op.b(); }
TensorId WeightFor(const pb::GroupedGemm& op, TensorId /*operand*/) { return op.matrices(); }
TensorId WeightFor(const pb::GroupedWeightGradient& op, TensorId /*operand*/) { return op.d_matrices(); }
TensorId WeightFor(const pb::Experts& op, TensorId operand) {
  return operand == op.x() ? op.in_matrices() : kNoTensor;
}
TensorId WeightFor(const pb::ExpertsBackward& op, TensorId operand) {
  if (operand == op.d_out()) return op.out_matrices();
  return operand == op.x() ? op.in_matrices() : kNoTensor;
}

class Quantizer {
 public:
  Quantizer(Module& module, const Fp8Layers& layers, bool training)
      : b_(module, code_), caster_(b_, training), layers_(layers) {}

  void Run(Graph& graph) && {
    for (const Instruction& next : graph.code) NoteReads(next.op);
    for (Instruction& next : graph.code) {
      if (GathersForOneLayer(next.op)) {
        const TensorId gathered = next.op.collective().out();
        gathers_.emplace(gathered, std::move(next));
        continue;
      }
      caster_.For(next.op.name());
      b_.Enter(next.layer, next.phase);
      VisitMutableOp(next.op, [this](auto& op) { Rewrite(op); });
      code_.push_back(std::move(next));
    }
    graph.code = std::move(code_);
  }

 private:
  // Null unless it is an FP8 layer.
  const Fp8Layer* LayerOf(const auto& op, TensorId operand = kNoTensor) const {
    const auto found = layers_.find(WeightFor(op, operand));
    return found != layers_.end() ? &found->second : nullptr;
  }

  void NoteReads(const pb::Op& op) {
    for (const Operand& operand : Operands(op)) {
      if (!operand.reads) continue;
      const Fp8Layer* layer =
          VisitOp(op, [&](const auto& details) { return LayerOf(details, operand.tensor); });
      const TensorId reader = layer != nullptr ? layer->weight : kNoTensor;
      TensorId& only = only_readers_.try_emplace(operand.tensor, reader).first->second;
      if (only != reader) only = kNoTensor;
    }
  }

  // Tokens that are gathered for one layer alone are cast first, which halves the transfer.
  bool GathersForOneLayer(const pb::Op& op) {
    return op.has_collective() && op.collective().kind() == pb::Collective::ALL_GATHER &&
           only_readers_[op.collective().out()] != kNoTensor;
  }

  TensorId ScaleOf(TensorId cast) const { return b_.TypeOf(cast).scale; }
  pb::Scaling Scaling(pb::Scaling in_blocks) const {
    return caster_.IsBlockwise() ? in_blocks : pb::PER_TENSOR;
  }

  struct Casts {
    TensorId tokens = kNoTensor;
    TensorId weight = kNoTensor;
    bool fast_accumulation = false;
  };

  // For a GEMM that gives a row for each token. A gradient's terms differ too much in size for fast
  // accumulation, and blocks are summed in fp32 anyway.
  Casts CastsFor(TensorId x, const Fp8Layer& layer, bool forward) {
    Casts casts = {.fast_accumulation = forward && !caster_.IsBlockwise()};
    casts.tokens = CastOnce(x, layer, forward ? Fp8Role::kInput : Fp8Role::kGradient, [&] {
      casts.weight = forward ? caster_.Weight(layer) : caster_.TransposedWeight(layer);
    });
    return casts;
  }

  void Rewrite(google::protobuf::Message& /*op*/) {}

  void Rewrite(pb::Gemm& op) {
    const Fp8Layer* layer = LayerOf(op);
    if (layer == nullptr) return;
    if (op.transpose_a()) {
      op.set_a(caster_.Transpose(CastOnce(op.a(), *layer, Fp8Role::kGradient), ".gradient_t"));
      op.set_b(caster_.Transpose(CastOnce(op.b(), *layer, Fp8Role::kInput), ".input_t"));
    } else {
      const Casts casts = CastsFor(op.a(), *layer, /*forward=*/op.transpose_b());
      op.set_a(casts.tokens);
      op.set_b(casts.weight);
      op.set_fast_accumulation(casts.fast_accumulation);
    }
    op.set_scaling(Scaling(op.transpose_a() ? pb::COLUMN_BLOCKS : pb::ROW_BLOCKS));
    if (op.scaling() == pb::ROW_BLOCKS) op.clear_workspace();
    op.set_a_scale(ScaleOf(op.a()));
    op.set_b_scale(ScaleOf(op.b()));
    op.set_transpose_a(false);
    op.set_transpose_b(true);
  }

  void Rewrite(pb::GroupedGemm& op) {
    const Fp8Layer* layer = LayerOf(op);
    if (layer == nullptr) return;
    const Casts casts = CastsFor(op.x(), *layer, /*forward=*/!op.backward());
    op.set_x(casts.tokens);
    op.set_matrices(casts.weight);
    op.set_fast_accumulation(casts.fast_accumulation);
    op.set_scaling(Scaling(pb::ROW_BLOCKS));
    op.set_x_scale(ScaleOf(op.x()));
    op.set_matrices_scale(ScaleOf(op.matrices()));
    op.set_backward(false);
  }

  void Rewrite(pb::GroupedWeightGradient& op) {
    const Fp8Layer* layer = LayerOf(op);
    if (layer == nullptr) return;
    if (op.d_bias() != kNoTensor) op.set_uncast_d_out(op.d_out());
    op.set_d_out(caster_.Transpose(CastOnce(op.d_out(), *layer, Fp8Role::kGradient), ".gradient_t",
                                   op.d_out_tokens()));
    op.set_x(caster_.Transpose(CastOnce(op.x(), *layer, Fp8Role::kInput), ".input_t", op.x_tokens()));
    op.set_scaling(Scaling(pb::COLUMN_BLOCKS));
    op.set_d_out_scale(ScaleOf(op.d_out()));
    op.set_x_scale(ScaleOf(op.x()));
    op.clear_d_out_tokens();
    op.clear_x_tokens();
  }

  // The rows beyond the first chunk stay in bf16, but their tokens may have travelled in FP8.
  TensorId ScaleIfGathered(const auto& op, TensorId x, Fp8Role role) {
    if (gathers_.contains(x)) CastOnce(x, *LayerOf(op, x), role);
    return ScaleOf(x);
  }

  void Rewrite(pb::Experts& op) { op.set_x_scale(ScaleIfGathered(op, op.x(), Fp8Role::kInput)); }

  void Rewrite(pb::ExpertsBackward& op) {
    op.set_x_scale(ScaleIfGathered(op, op.x(), Fp8Role::kInput));
    op.set_d_out_scale(ScaleIfGathered(op, op.d_out(), Fp8Role::kGradient));
  }

  // A cast stays behind its input's maker, to be fused into that, and a gather before its GEMM, to be cut
  // into chunks with that. Whatever else the GEMM needs comes `between` them.
  TensorId CastOnce(
      TensorId x, const Fp8Layer& layer, Fp8Role role, const std::function<void()>& between = [] {}) {
    const auto [entry, is_new] = casts_.try_emplace({x, layer.index});
    auto gather = gathers_.extract(x);
    if (is_new) entry->second = caster_.Tokens(gather ? gather.mapped().op.collective().x() : x, layer, role);
    between();
    if (gather) entry->second = Gather(std::move(gather.mapped()), entry->second);
    return entry->second;
  }

  TensorId Gather(Instruction gather, TensorId cast) {
    const TensorId out = gather.op.collective().out();
    Type gathered = b_.TypeOf(out);
    gathered.dtype = b_.TypeOf(cast).dtype;
    gathered.scale = ScaleOf(cast);
    if (caster_.IsBlockwise()) {
      pb::Op& op = code_.emplace_back(gather).op;
      op.set_name(op.name() + ".scales");
      op.mutable_collective()->set_x(gathered.scale);
      gathered.scale =
          b_.tensors().New(op.name(), gathered.PerToken(pb::F32, b_.TypeOf(gathered.scale).cols));
      op.mutable_collective()->set_out(gathered.scale);
    }
    b_.tensors().Retype(out, gathered);
    gather.op.mutable_collective()->set_x(cast);
    code_.push_back(std::move(gather));
    return out;
  }

  Code code_;
  Builder b_;
  Caster caster_;
  const Fp8Layers& layers_;
  // For a value that one FP8 layer alone reads, that layer's weight.
  std::unordered_map<TensorId, TensorId> only_readers_;
  std::unordered_map<TensorId, Instruction> gathers_;  // By their results, until their first reader comes.
  // By value and layer, since each layer has its own scales.
  std::map<std::pair<TensorId, int64_t>, TensorId> casts_;
};

}  // namespace

void QuantizeLinears(Module& module) {
  if (!module.plan.training().fp8()) return;
  const Fp8Layers layers = DeclareFp8Layers(module);
  for (Stage& stage : module.stages) {
    Quantizer(module, layers, /*training=*/true).Run(stage.training);
    Quantizer(module, layers, /*training=*/false).Run(stage.evaluation);
  }
}

}  // namespace mplan
