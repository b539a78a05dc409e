// A kernel that writes FP8 itself saves the write and the read of a bf16 tensor.

#include <concepts>
#include <unordered_map>

#include "compiler/ir/uses.h"
#include "compiler/passes/passes.h"
#include "schema/state.h"

namespace mplan {
namespace {

// An op says that it can cast its result by having the operands for that.
template <typename Op>
concept Casts = requires(Op op) { op.set_amax(kNoTensor); };

template <typename Op>
concept Transposes = Casts<Op> && requires(Op op) { op.set_transposed(kNoTensor); };

TensorId ResultOf(const auto& op) { return op.out(); }
TensorId ResultOf(const pb::ActivationBackward& op) { return op.d_x(); }
void SetResult(auto& op, TensorId result) { op.set_out(result); }
void SetResult(pb::ActivationBackward& op, TensorId result) { op.set_d_x(result); }

bool CanCast(const Tensors& /*tensors*/, const auto& op) { return op.scale() == kNoTensor; }

// The fused kernel turns whole heads, in two halves of whole chunks.
bool CanCast(const Tensors& tensors, const pb::Rope& rope) {
  const int64_t turned = tensors.TypeOf(rope.table()).cols;
  return rope.inverse() && rope.head_size() == turned && turned % 16 == 0;
}

// Makes `op` do the work of the cast that follows it, if it can.
bool Absorb(const Tensors& tensors, pb::Op& op, const pb::Quantize& cast) {
  return VisitMutableOp(op, [&]<typename Op>(Op& details) {
    if constexpr (Casts<Op>) {
      if (ResultOf(details) != cast.x() || !CanCast(tensors, details)) return false;
      details.set_scale(cast.scale());
      details.set_amax(cast.amax());
      SetResult(details, cast.out());
    }
    return Casts<Op>;
  });
}

void FuseIntoProducers(const Tensors& tensors, Graph& graph) {
  Readers readers = CountReaders(tensors, graph);
  Code fused;
  for (Instruction& next : graph.code) {
    if (next.op.has_quantize() && readers[next.op.quantize().x()] == 1 && !fused.empty() &&
        fused.back().phase == next.phase && Absorb(tensors, fused.back().op, next.op.quantize()))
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
      if constexpr (Transposes<Op>) makers[ResultOf(details)] = &next.op;
    });
    if (!next.op.has_transpose() || tensors.Lasts(next.op.transpose().x())) continue;
    const pb::Transpose& transpose = next.op.transpose();
    const auto maker = makers.extract(transpose.x());
    if (maker.empty()) continue;
    VisitMutableOp(*maker.mapped(), [&]<typename Op>(Op& details) {
      if constexpr (Transposes<Op>) details.set_transposed(transpose.out());
      if constexpr (std::same_as<Op, pb::Quantize> || std::same_as<Op, pb::Activation>) {
        if (readers[details.out()] == 1) details.clear_out();
      }
    });
    next.op.clear_kind();
  }
  RemoveCleared(graph.code);
}

}  // namespace

void FuseCasts(Module& module) {
  if (module.State(kFp8Scales) == kNoTensor) return;
  for (Graph* graph : module.Graphs()) {
    FuseIntoProducers(module.tensors, *graph);
    FuseTransposes(module.tensors, *graph);
  }
}

}  // namespace mplan
