#include "runtime/kernels/fp8/bind.h"

#include "runtime/kernels/linear/gemm.h"
#include "runtime/kernels/linear/kernels.h"
#include "schema/fused_gemm.h"

namespace mplan::gpu {
namespace {

// Our custom GEMM competes with cuBLASLt's followed by the activation's own kernel.
Kernel BindFused(const auto& op, const BindContext& at) {
  return at.gemms().Bind(GemmOf(op), at.binding(), CustomGemmFor(op, at.binding()),
                         Bind(ActivationOf(op), at));
}

// cuBLASLt wants a token's scales far apart, where an all-gather or a chunk of tokens would not find them.
Kernel BindInRowBlocks(const pb::Gemm& op, const BindContext& at) {
  const Matrix out = at.Rows(op.out());
  return OnHopperAlone(at, Fp8GemmArgs{.a = Fp8Input(at.binding(), op.a(), op.a_scale()),
                                       .b = Fp8Input(at.binding(), op.b(), op.b_scale()),
                                       .bias = at.Rows(op.bias()),
                                       .addend = at.accumulate() ? out : at.Rows(op.addend()),
                                       .out = out,
                                       .blockwise = true});
}

}  // namespace

Kernel Bind(const pb::Gemm& op, const BindContext& at) {
  if (op.scaling() == pb::ROW_BLOCKS) return BindInRowBlocks(op, at);
  return at.gemms().Bind(op, at.binding(), CustomGemmFor(op, at.binding()));
}
Kernel Bind(const pb::SwigluGemm& op, const BindContext& at) { return BindFused(op, at); }
Kernel Bind(const pb::SwigluGemmBackward& op, const BindContext& at) { return BindFused(op, at); }

}  // namespace mplan::gpu
