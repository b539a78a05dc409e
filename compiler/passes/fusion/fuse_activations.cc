// Inside a GEMM, SwiGLU and its gradient run while the tensor cores work, and do not read its result back.

#include <unordered_map>
#include <utility>

#include "compiler/ir/uses.h"
#include "compiler/passes/passes.h"
#include "schema/casts.h"
#include "schema/visit.h"

namespace mplan {
namespace {

// Of the FP8 GEMMs, only those with fast accumulation leave the warps free for other work.
bool IsPlain(const pb::Gemm& op) {
  return op.bias() == kNoTensor && op.addend() == kNoTensor && !op.transpose_a() &&
         (op.a_scale() == kNoTensor || op.fast_accumulation());
}

bool IsPlain(const pb::GroupedGemm& op) { return op.bias() == kNoTensor && op.x_scale() == kNoTensor; }

bool IsForward(const pb::Op& op) {
  return op.has_gemm() ? op.gemm().transpose_b() : !op.grouped_gemm().backward();
}

// The fused kernels write FP8 if and only if they read it.
bool IsSwigluFor(const pb::Op& gemm, const auto& op) {
  const Cast cast = CastOf(op);
  return op.function() == pb::SWIGLU && !cast.NeedsSquares() &&
         static_cast<bool>(cast) == gemm.gemm().fast_accumulation();
}

pb::SwigluGemm Fused(const pb::Gemm& gemm, const pb::Activation& activation) {
  pb::SwigluGemm op;
  op.set_x(gemm.a());
  op.set_matrix(gemm.b());
  op.set_projected(gemm.out());
  op.set_out(activation.out());
  op.set_workspace(gemm.workspace());
  op.set_x_scale(gemm.a_scale());
  op.set_matrix_scale(gemm.b_scale());
  op.set_scale(activation.scale());
  op.set_amax(activation.amax());
  op.set_transposed(activation.transposed());
  return op;
}

pb::SwigluGemmBackward Fused(const pb::Gemm& gemm, const pb::ActivationBackward& activation) {
  pb::SwigluGemmBackward op;
  op.set_d_y(gemm.a());
  op.set_matrix(gemm.b());
  op.set_projected(activation.x());
  op.set_d_out(gemm.out());
  op.set_d_projected(activation.d_x());
  op.set_workspace(gemm.workspace());
  return op;
}

template <typename Op>
Op FusedGroups(const pb::GroupedGemm& gemm, const auto& activation) {
  Op op;
  op.set_tokens(gemm.tokens());
  op.set_offsets(gemm.offsets());
  op.set_matrices(gemm.matrices());
  op.set_used_rows(activation.used_rows());
  op.set_row_weights(activation.row_weights());
  op.set_projected(activation.x());
  return op;
}

void Absorb(pb::Op& gemm, const pb::Activation& activation) {
  if (gemm.has_gemm()) {
    *gemm.mutable_swiglu_gemm() = Fused(gemm.gemm(), activation);
    return;
  }
  auto op = FusedGroups<pb::GroupedSwigluGemm>(gemm.grouped_gemm(), activation);
  op.set_x(gemm.grouped_gemm().x());
  op.set_out(activation.out());
  *gemm.mutable_grouped_swiglu_gemm() = std::move(op);
}

void Absorb(pb::Op& gemm, const pb::ActivationBackward& activation) {
  if (gemm.has_gemm()) {
    *gemm.mutable_swiglu_gemm_backward() = Fused(gemm.gemm(), activation);
    return;
  }
  auto op = FusedGroups<pb::GroupedSwigluGemmBackward>(gemm.grouped_gemm(), activation);
  op.set_d_y(gemm.grouped_gemm().x());
  op.set_d_out(activation.d_out());
  op.set_d_projected(activation.d_x());
  op.set_d_row_weights(activation.d_row_weights());
  *gemm.mutable_grouped_swiglu_gemm_backward() = std::move(op);
}

// The gradient's GEMM moves down to the activation, which may only then overwrite its input: a
// recomputation in between still reads that.
class ActivationFuser {
 public:
  ActivationFuser(const Tensors& tensors, const Graph& graph) : readers_(CountReaders(tensors, graph)) {}

  void Rewrite(Code& code) {
    for (Instruction& next : code) {
      current_ = &next;
      VisitOp(next.op, [this](const auto& op) { Visit(op); });
    }
    RemoveCleared(code);
  }

 private:
  void Visit(const google::protobuf::Message& /*op*/) {}

  void Visit(const pb::Gemm& op) {
    if (IsPlain(op)) gemms_[op.out()] = current_;
  }

  void Visit(const pb::GroupedGemm& op) {
    if (IsPlain(op)) gemms_[op.out()] = current_;
  }

  void Visit(const pb::Activation& op) {
    Instruction* gemm = GemmOf(op.x());
    if (gemm == nullptr || gemm + 1 != current_ || !IsSwigluFor(gemm->op, op) || !IsForward(gemm->op)) return;
    Absorb(gemm->op, op);
    current_->op.clear_kind();
  }

  void Visit(const pb::ActivationBackward& op) {
    Instruction* gemm = GemmOf(op.d_out());
    if (gemm == nullptr || !IsSwigluFor(gemm->op, op) || IsForward(gemm->op) || readers_[op.d_out()] != 1)
      return;
    Absorb(gemm->op, op);
    current_->op = std::exchange(gemm->op, {});
  }

  // Null unless a plain GEMM of the current phase made the value.
  Instruction* GemmOf(TensorId value) const {
    const auto found = gemms_.find(value);
    return found != gemms_.end() && found->second->phase == current_->phase ? found->second : nullptr;
  }

  Readers readers_;
  std::unordered_map<TensorId, Instruction*> gemms_;  // By their results.
  Instruction* current_ = nullptr;
};

}  // namespace

void FuseActivations(Module& module) {
  // Only Hopper has the fused kernel. Other GPUs would run its two parts.
  if (module.plan.target().architecture() != pb::Target::HOPPER) return;
  for (Graph* graph : module.Graphs()) ActivationFuser(module.tensors, *graph).Rewrite(graph->code);
}

}  // namespace mplan
