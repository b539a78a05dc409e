#include "runtime/kernels/fp8/bind.h"

namespace mplan::gpu {

Fp8Output CastOutput(const Binding& binding, const Cast& cast) {
  const View plain = binding[cast.out];
  const View turned = binding[cast.transposed];
  return {.out = plain.As<uint8_t>(),
          .transposed = turned.As<uint8_t>(),
          .rows = plain ? plain.rows : turned.cols,
          .cols = plain ? plain.cols : turned.rows,
          .scale = binding[cast.scale].As<float>(),
          .amax = binding[cast.amax].As<float>(),
          .is_e5m2 = (plain ? plain : turned).dtype == pb::E5M2};
}

BlockOutput BlockOutputOf(const BindContext& at, const Cast& cast, int64_t rows, int64_t cols) {
  BlockOutput result = {.cast = CastOutput(at.binding(), cast),
                        .out_scales = at.Floats(cast.out_scales),
                        .transposed_scales = at.Floats(cast.transposed_scales),
                        .groups = GroupsOf(at, cast.offsets),
                        .matrices = static_cast<int>(cast.matrices)};
  result.cast.rows = rows;
  result.cast.cols = cols;
  return result;
}

Fp8Matrix Fp8Input(const Binding& binding, TensorId id, TensorId scale) {
  const View view = binding[id];
  return {view.As<uint8_t>(), view.rows, view.cols, binding[scale].As<float>(), view.dtype == pb::E5M2};
}

RowGroups GroupsOf(const BindContext& at, TensorId offsets, TensorId tokens) {
  if (offsets == kNoTensor) return {};
  return {at.Ints(offsets), at.Columns(offsets) - 1, at.Ints(tokens)};
}

Kernel Bind(const pb::Quantize& op, const BindContext& at) {
  const Matrix x = CastInput(at, op.x());
  const Cast cast = CastOf(op);
  if (cast.NeedsSquares()) return Launcher(BlockQuantizeArgs{x, BlockOutputOf(at, cast, x.rows, x.cols)});
  return Launcher(QuantizeArgs{x, CastOutput(at.binding(), cast)});
}

Kernel Bind(const pb::Transpose& op, const BindContext& at) {
  const Fp8Matrix x = Fp8Input(at.binding(), op.x(), op.x_scales());
  const Cast cast = CastOf(op);
  if (!cast.NeedsSquares()) return Launcher(TransposeArgs{x.data, CastOutput(at.binding(), cast)});
  BlockOutput result =
      BlockOutputOf(at, cast, op.tokens() != kNoTensor ? at[op.tokens()].rows : x.rows, x.cols);
  result.groups.tokens = at.Ints(op.tokens());
  return Launcher(BlockTransposeArgs{x, result});
}

Kernel Bind(const pb::UpdateScales& op, const BindContext& at) {
  const View scales = at.Typed(op.scales(), pb::F32);
  return Launcher(UpdateScalesArgs{.scales = scales.As<Fp8Scale>(), .count = scales.rows});
}

}  // namespace mplan::gpu
