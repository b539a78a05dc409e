// An Add or a RoPE costs a pass over memory. In a GEMM's epilogue or a neighbouring kernel it is nearly free.

#include <concepts>

#include "compiler/ir/uses.h"
#include "compiler/passes/passes.h"
#include "schema/kernel_limits.h"

namespace mplan {
namespace {

// Each Absorb makes `op` do the work of the Add that follows it, if it can.

bool Absorb(pb::Gemm& op, const pb::Add& add) {
  const bool has_room = op.addend() == kNoTensor && (add.x_bias() == kNoTensor || op.bias() == kNoTensor);
  if (op.out() != add.x() || add.has_dropout() || !has_room) return false;
  if (add.x_bias() != kNoTensor) op.set_bias(add.x_bias());
  op.set_addend(add.residual());
  op.set_out(add.out());
  return true;
}

// An Add applies its bias, then its dropout, then its residual.
bool Absorb(pb::Add& op, const pb::Add& add) {
  const bool in_order =
      op.residual() == kNoTensor && add.x_bias() == kNoTensor && !(op.has_dropout() && add.has_dropout());
  if (op.out() != add.x() || !in_order) return false;
  const TensorId x = op.x();
  op.MergeFrom(add);
  op.set_x(x);
  return true;
}

bool OnlyAddsResidualTo(const pb::Add& add, TensorId x) {
  return add.x() == x && add.x_bias() == kNoTensor && !add.has_dropout();
}

template <typename Op>
  requires std::same_as<Op, pb::Embed> || std::same_as<Op, pb::Unpermute>
bool Absorb(Op& op, const pb::Add& add) {
  if (!OnlyAddsResidualTo(add, op.out()) || op.addend() != kNoTensor) return false;
  op.set_addend(add.residual());
  op.set_out(add.out());
  return true;
}

bool Absorb(pb::NormBackward& op, const pb::Add& add) {
  if (!OnlyAddsResidualTo(add, op.d_x()) || op.addend() != kNoTensor) return false;
  op.set_addend(add.residual());
  op.set_d_x(add.out());
  return true;
}

bool AbsorbAdd(pb::Op& op, const pb::Add& add) {
  return VisitMutableOp(op, [&add](auto& details) {
    if constexpr (requires { Absorb(details, add); }) return Absorb(details, add);
    return false;
  });
}

// The sum is still stored, so it may have other readers.
void PrependAdd(pb::Norm& norm, const pb::Add& add) {
  norm.set_x(add.x());
  norm.set_x_bias(add.x_bias());
  norm.set_global_positions(add.global_positions());
  norm.set_residual(add.residual());
  norm.set_sum(add.out());
  if (add.has_dropout()) *norm.mutable_dropout() = add.dropout();
}

// Makes the QK norm, or its gradient, do the work of the RoPE beside it, if it can.
bool TakeOver(const Tensors& tensors, auto& norm, const pb::Rope& rope) {
  const pb::HeadNormShape& shape = norm.shape();
  if (rope.heads() != shape.query_heads() + shape.key_heads() || rope.head_size() != shape.head_size() ||
      tensors.TypeOf(rope.table()).cols % gpu::kFusedRopeMultiple != 0)
    return false;
  norm.set_positions(rope.positions());
  norm.set_table(rope.table());
  return true;
}

// `second` follows `first`, and becomes both.
bool FuseRope(const Tensors& tensors, Readers& readers, pb::Op& first, pb::Op& second) {
  if (first.has_head_norm() && second.has_rope()) {
    const pb::Rope& rope = second.rope();
    if (rope.inverse() || rope.x() != first.head_norm().out() || readers[rope.x()] != 1 ||
        !TakeOver(tensors, *first.mutable_head_norm(), rope))
      return false;
    first.mutable_head_norm()->set_out(rope.out());
    second = first;
    return true;
  }
  const pb::Rope& rope = first.rope();
  if (!rope.inverse() || rope.out() != second.head_norm_backward().d_out() || readers[rope.out()] != 1 ||
      !TakeOver(tensors, *second.mutable_head_norm_backward(), rope))
    return false;
  second.mutable_head_norm_backward()->set_d_out(rope.x());
  return true;
}

void FuseGraph(const Tensors& tensors, Graph& graph) {
  Readers readers = CountReaders(tensors, graph);
  Code fused;
  for (Instruction& next : graph.code) {
    if (!fused.empty() && fused.back().phase == next.phase) {
      pb::Op& previous = fused.back().op;
      if (next.op.has_add() && readers[next.op.add().x()] == 1 && AbsorbAdd(previous, next.op.add()))
        continue;
      if (next.op.has_norm() && previous.has_add() && previous.add().out() == next.op.norm().x()) {
        PrependAdd(*next.op.mutable_norm(), previous.add());
        fused.pop_back();
      } else if (FuseRope(tensors, readers, previous, next.op)) {
        fused.pop_back();
      }
    }
    fused.push_back(std::move(next));
  }
  graph.code = std::move(fused);
}

}  // namespace

void Fuse(Module& module) {
  for (Graph* graph : module.Graphs()) FuseGraph(module.tensors, *graph);
}

}  // namespace mplan
