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
Kernel BindBlockwise(const pb::Gemm& op, const BindContext& at) {
  const Fp8Matrix a = Fp8Input(at, op.a(), op.a_scale());
  const Fp8Matrix b = Fp8Input(at, op.b(), op.b_scale());
  const Matrix out = at.Rows(op.out());
  if (op.scaling() == pb::COLUMN_BLOCKS) {
    return OnHopperAlone(
        at, Fp8WeightGradientArgs{
                .d_out = a, .x = b, .total = out, .blockwise = true, .accumulate = at.accumulate()});
  }
  return OnHopperAlone(at, Fp8GemmArgs{.a = a,
                                       .b = b,
                                       .bias = at.Rows(op.bias()),
                                       .addend = at.accumulate() ? out : at.Rows(op.addend()),
                                       .out = out,
                                       .blockwise = true});
}

}  // namespace

Kernel Bind(const pb::Gemm& op, const BindContext& at) {
  if (op.scaling() != pb::PER_TENSOR) return BindBlockwise(op, at);
  return at.gemms().Bind(op, at.binding(), CustomGemmFor(op, at.binding()));
}
Kernel Bind(const pb::SwigluGemm& op, const BindContext& at) { return BindFused(op, at); }
Kernel Bind(const pb::SwigluGemmBackward& op, const BindContext& at) { return BindFused(op, at); }

}  // namespace mplan::gpu
