// A kernel that writes FP8 itself saves the write and the read of a bf16 tensor.

#include <unordered_map>

#include "compiler/ir/readers.h"
#include "compiler/passes/passes.h"

namespace mplan {
namespace {

// The fused kernel turns whole heads, in two halves of whole chunks.
bool CanCast(const Tensors& tensors, const pb::Rope& rope) {
  const int64_t turned = tensors.TypeOf(rope.table()).cols;
  return rope.inverse() && (rope.head_size() == 0 || rope.head_size() == turned) && turned % 16 == 0;
}

// Makes `op` do the work of the cast that follows it, if it can.
bool Absorb(const Tensors& tensors, pb::Op& op, const pb::Quantize& cast) {
  const auto take_scale = [&cast](auto& details) -> auto& {
    details.set_unit(cast.unit());
    details.set_maximum(cast.maximum());
    return details;
  };
  if (op.norm().out() == cast.x()) {
    take_scale(*op.mutable_norm()).set_out(cast.out());
  } else if (op.activation().out() == cast.x()) {
    take_scale(*op.mutable_activation()).set_out(cast.out());
  } else if (op.activation_backward().d_x() == cast.x()) {
    take_scale(*op.mutable_activation_backward()).set_d_x(cast.out());
  } else if (op.rope().out() == cast.x() && CanCast(tensors, op.rope())) {
    take_scale(*op.mutable_rope()).set_out(cast.out());
  } else {
    return false;
  }
  return true;
}

void FuseIntoProducers(const Tensors& tensors, Graph& graph) {
  Readers readers = CountReaders(tensors, graph);
  Code fused;
  for (Instruction& next : graph.code) {
    const pb::Quantize& cast = next.op.quantize();
    if (next.op.has_quantize() && readers[cast.x()] == 1 && !fused.empty() &&
        fused.back().phase == next.phase && Absorb(tensors, fused.back().op, cast))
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
    pb::Op& op = next.op;
    if (op.has_quantize()) makers[op.quantize().out()] = &op;
    if (op.has_activation()) makers[op.activation().out()] = &op;
    if (op.has_activation_backward()) makers[op.activation_backward().d_x()] = &op;
    if (op.has_rope()) makers[op.rope().out()] = &op;
    if (!op.has_transpose() || !makers.contains(op.transpose().x())) continue;
    pb::Op& maker = *makers.at(op.transpose().x());
    const auto take_over = [&](auto& details) {
      details.set_transposed(op.transpose().out());
      if (readers[details.out()] == 1) details.clear_out();
    };
    if (maker.has_quantize()) take_over(*maker.mutable_quantize());
    if (maker.has_activation()) take_over(*maker.mutable_activation());
    if (maker.has_activation_backward())
      maker.mutable_activation_backward()->set_transposed(op.transpose().out());
    if (maker.has_rope()) maker.mutable_rope()->set_transposed(op.transpose().out());
    op.clear_kind();
  }
  std::erase_if(graph.code,
                [](const Instruction& next) { return next.op.kind_case() == pb::Op::KIND_NOT_SET; });
}

}  // namespace

void FuseCasts(Module& module) {
  if (module.fp8_scales == kNoTensor) return;
  for (Stage& stage : module.stages) {
    for (Graph* graph : {&stage.training, &stage.evaluation}) {
      FuseIntoProducers(module.tensors, *graph);
      FuseTransposes(module.tensors, *graph);
    }
  }
}

}  // namespace mplan
