// Inside a product, SwiGLU and its gradient run while the tensor cores work, and do not read its result back.

#include <unordered_map>
#include <utility>

#include "compiler/ir/readers.h"
#include "compiler/passes/passes.h"

namespace mplan {
namespace {

bool IsPlain(const pb::Gemm& op) {
  return op.bias() == kNoTensor && op.addend() == kNoTensor && op.a_unit() == kNoTensor && !op.transpose_a();
}

bool IsPlainSwiglu(const auto& op) {
  return op.function() == pb::SWIGLU && op.unit() == kNoTensor && op.used_rows() == kNoTensor;
}

pb::SwigluGemm Fused(const pb::Gemm& product, const pb::Activation& activation) {
  pb::SwigluGemm op;
  op.set_x(product.a());
  op.set_matrix(product.b());
  op.set_projected(product.out());
  op.set_out(activation.out());
  op.set_workspace(product.workspace());
  return op;
}

pb::SwigluGemmBackward Fused(const pb::Gemm& product, const pb::ActivationBackward& activation) {
  pb::SwigluGemmBackward op;
  op.set_d_y(product.a());
  op.set_matrix(product.b());
  op.set_projected(activation.x());
  op.set_d_out(product.out());
  op.set_d_projected(activation.d_x());
  op.set_workspace(product.workspace());
  return op;
}

// The gradient's product moves down to the activation, which may only then overwrite its input: a
// recomputation in between still reads that.
void FuseGraph(const Tensors& tensors, Graph& graph) {
  Readers readers = CountReaders(tensors, graph);
  std::unordered_map<TensorId, Instruction*> products;  // By their results.
  const Instruction* previous = nullptr;
  for (Instruction& next : graph.code) {
    pb::Op& op = next.op;
    if (op.has_gemm() && IsPlain(op.gemm())) products[op.gemm().out()] = &next;
    const auto found =
        products.find(op.has_activation() ? op.activation().x() : op.activation_backward().d_out());
    if (found != products.end() && found->second->phase == next.phase) {
      pb::Op& product = found->second->op;
      if (op.has_activation() && IsPlainSwiglu(op.activation()) && product.gemm().transpose_b() &&
          found->second == previous) {
        *product.mutable_swiglu_gemm() = Fused(product.gemm(), op.activation());
        op.clear_kind();
      } else if (op.has_activation_backward() && IsPlainSwiglu(op.activation_backward()) &&
                 !product.gemm().transpose_b() && readers[found->first] == 1) {
        *product.mutable_swiglu_gemm_backward() = Fused(product.gemm(), op.activation_backward());
        op = std::exchange(product, {});
      }
    }
    previous = &next;
  }
  std::erase_if(graph.code,
                [](const Instruction& next) { return next.op.kind_case() == pb::Op::KIND_NOT_SET; });
}

}  // namespace

void FuseActivations(Module& module) {
  // GPUs without FP8 are too old for the fused kernel, and would only run its two parts.
  if (!module.spec.cluster.gpu_fp8) return;
  for (Stage& stage : module.stages) {
    FuseGraph(module.tensors, stage.training);
    FuseGraph(module.tensors, stage.evaluation);
  }
}

}  // namespace mplan
