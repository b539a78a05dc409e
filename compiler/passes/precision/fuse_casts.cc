// A kernel that writes FP8 itself saves the write and the read of a bf16 tensor.

#include <concepts>
#include <unordered_map>

#include "compiler/ir/builder.h"
#include "compiler/ir/uses.h"
#include "compiler/passes/passes.h"
#include "schema/casts.h"
#include "schema/fp8_blocks.h"

namespace mplan {
namespace {

// An op says that it can cast its result by having the operands for that.
template <typename Op>
concept Casts = requires(Op op) { op.set_amax(kNoTensor); };

template <typename Op>
concept Transposes = Casts<Op> && requires(Op op) { op.set_transposed(kNoTensor); };

template <typename Op>
concept InSquares = Transposes<Op> && requires(Op op) { op.set_out_scales(kNoTensor); };

void SetResult(auto& op, TensorId result) { op.set_out(result); }
void SetResult(pb::ActivationBackward& op, TensorId result) { op.set_d_x(result); }

bool CanCast(const Tensors& /*tensors*/, const auto& op, const Cast& cast) {
  return !CastOf(op) && !cast.NeedsSquares();
}

bool CanCast(const Tensors& /*tensors*/, const pb::Activation& op, const Cast& cast) {
  return !cast.NeedsSquares() || op.function() == pb::SWIGLU;
}

// No block may have columns of both halves.
bool CanCast(const Tensors& tensors, const pb::ActivationBackward& op, const Cast& cast) {
  return (!cast.NeedsSquares() || op.function() == pb::SWIGLU) &&
         (!cast.IsBlockwise() || tensors.TypeOf(op.d_out()).cols % kFp8Block == 0);
}

// The fused kernel turns whole heads, in two halves of whole chunks.
bool CanCast(const Tensors& tensors, const pb::Rope& rope, const Cast& cast) {
  const int64_t turned = tensors.TypeOf(rope.table()).cols;
  return !cast.NeedsSquares() && rope.inverse() && rope.head_size() == turned && turned % 16 == 0;
}

// Makes `op` do the work of the cast that follows it, if it can.
bool Absorb(Builder& b, pb::Op& op, const pb::Quantize& cast) {
  return VisitMutableOp(op, [&]<typename Op>(Op& details) {
    if constexpr (Casts<Op>) {
      if (CastOf(details).out != cast.x() || !CanCast(b.tensors(), details, CastOf(cast))) return false;
      details.set_scale(cast.scale());
      details.set_amax(cast.amax());
      SetResult(details, cast.out());
    }
    if constexpr (InSquares<Op>) {
      details.set_out_scales(cast.out_scales());
      details.set_offsets(cast.offsets());
    }
    if constexpr (std::same_as<Op, pb::ActivationBackward>) {
      const Type d_out = b.TypeOf(details.d_out());
      if (details.row_weights() != kNoTensor)
        details.set_workspace(b.Workspace(WeightedCastWorkspaceBytes(d_out.rows, d_out.cols)));
    }
    return Casts<Op>;
  });
}

void FuseIntoProducers(Module& module, Graph& graph) {
  Readers readers = CountReaders(module.tensors, graph);
  Code fused;
  Builder b(module, fused);
  for (Instruction& next : graph.code) {
    if (next.op.has_quantize() && readers[next.op.quantize().x()] == 1 && !fused.empty() &&
        fused.back().phase == next.phase && Absorb(b, fused.back().op, next.op.quantize()))
      continue;
    fused.push_back(std::move(next));
  }
  graph.code = std::move(fused);
}

// A kernel that works in tiles writes the transposed copy too, which is then what the backward pass
// keeps. A norm works in rows, and cannot.
void FuseTransposes(const Tensors& tensors, Graph& graph) {
  Readers readers = CountReaders(tensors, graph);
  std::unordered_map<TensorId, pb::Op*> makers;
  for (Instruction& next : graph.code) {
    VisitMutableOp(next.op, [&]<typename Op>(Op& details) {
      if constexpr (Transposes<Op>) makers[CastOf(details).out] = &next.op;
    });
    if (!next.op.has_transpose() || tensors.Lasts(next.op.transpose().x())) continue;
    const pb::Transpose& transpose = next.op.transpose();
    if (transpose.tokens() != kNoTensor) continue;
    const auto maker = makers.extract(transpose.x());
    if (maker.empty()) continue;
    VisitMutableOp(*maker.mapped(), [&]<typename Op>(Op& details) {
      if constexpr (Transposes<Op>) details.set_transposed(transpose.out());
      if constexpr (InSquares<Op>) details.set_transposed_scales(transpose.out_scales());
      if constexpr (std::same_as<Op, pb::Quantize> || std::same_as<Op, pb::Activation>) {
        if (readers[details.out()] == 1) details.clear_out(), details.clear_out_scales();
      }
    });
    next.op.clear_kind();
  }
  RemoveCleared(graph.code);
}

}  // namespace

void FuseCasts(Module& module) {
  if (!module.plan.training().fp8()) return;
  for (Graph* graph : module.Graphs()) {
    FuseIntoProducers(module, *graph);
    FuseTransposes(module.tensors, *graph);
  }
}

}  // namespace mplan
