#include "runtime/kernels/cuda/fp8_binder.h"

namespace mplan::gpu {
namespace {

View RequireWide(const View& view) {
  if (view && (view.cols % 8 != 0 || view.stride != view.cols || !IsAligned(view.data)))
    throw NoFastKernel("the FP8 casts take only aligned, contiguous rows of whole multiples of 8 columns");
  return view;
}

}  // namespace

Matrix Fp8Binder::Input(TensorId id) const { return ToMatrix(RequireWide(Typed(id, pb::BF16))); }

Fp8Output Fp8Binder::Result(TensorId out, TensorId transposed, TensorId unit, TensorId maximum) const {
  const View plain = RequireWide(binding_[out]);
  const View turned = RequireWide(binding_[transposed]);
  return {.out = plain.As<uint8_t>(),
          .transposed = turned.As<uint8_t>(),
          .rows = plain ? plain.rows : turned.cols,
          .cols = plain ? plain.cols : turned.rows,
          .unit = Floats(unit),
          .maximum = Floats(maximum),
          .is_e5m2 = (plain ? plain : turned).dtype == pb::E5M2};
}

Kernel Fp8Binder::Bind(const pb::Quantize& op) const {
  return Launcher(
      QuantizeArgs{.x = Input(op.x()), .result = Result(op.out(), op.transposed(), op.unit(), op.maximum())});
}

Kernel Fp8Binder::Bind(const pb::Transpose& op) const {
  return Launcher(TransposeArgs{.x = RequireWide(binding_[op.x()]).As<uint8_t>(),
                                .result = Result(kNoTensor, op.out(), kNoTensor, kNoTensor)});
}

Kernel Fp8Binder::Bind(const pb::Activation& op) const {
  const Fp8Output result = Result(op.out(), op.transposed(), op.unit(), op.maximum());
  if (result.is_e5m2 || result.cols % 8 != 0)
    throw NoFastKernel("a fused activation writes only E4M3, in whole multiples of 8 columns");
  return Launcher(ActivationCastArgs{
      .x = Input(op.x()), .function = static_cast<Nonlinearity>(op.function()), .result = result});
}

Kernel Fp8Binder::Bind(const pb::ActivationBackward& op) const {
  const Fp8Output result = Result(op.d_x(), op.transposed(), op.unit(), op.maximum());
  if (!result.is_e5m2) throw NoFastKernel("a fused activation's gradient is written only in E5M2");
  return Launcher(ActivationCastArgs{.x = Input(op.x()),
                                     .d_out = Input(op.d_out()),
                                     .function = static_cast<Nonlinearity>(op.function()),
                                     .result = result});
}

Kernel Fp8Binder::Bind(const pb::Norm& op, const NormArgs& norm) const {
  for (const TensorId id : {op.x(), op.bias(), op.residual(), op.sum(), op.gain(), op.shift()}) Input(id);
  const Fp8Output result = Result(op.out(), kNoTensor, op.unit(), op.maximum());
  if (result.is_e5m2) throw NoFastKernel("a fused norm writes only E4M3");
  return Launcher(NormCastArgs{.norm = norm, .result = result});
}

Kernel Fp8Binder::Bind(const pb::Rope& op, const RopeArgs& rope) const {
  Input(op.x());
  RequireWide(binding_[op.table()]);
  const Fp8Output result = Result(op.out(), op.transposed(), op.unit(), op.maximum());
  const int64_t size = rope.table.cols;
  if (!result.is_e5m2 || rope.head_size != size || size % 16 != 0 || result.cols % size != 0)
    throw NoFastKernel("a fused RoPE writes only E5M2, and turns whole heads of a multiple of 16 columns");
  return Launcher(RopeCastArgs{.rope = rope, .result = result});
}

Kernel Fp8Binder::Bind(const pb::UpdateScales& op) const {
  const View scales = Typed(op.scales(), pb::F32);
  return Launcher(UpdateScalesArgs{.scales = scales.As<Fp8Scale>(), .count = scales.rows});
}

}  // namespace mplan::gpu
