#include "runtime/kernels/elementwise/bind.h"

#include "runtime/kernels/fp8/bind.h"
#include "schema/fp8_blocks.h"

namespace mplan::gpu {

static_assert(static_cast<int>(Nonlinearity::kClampedSwiglu) == pb::Nonlinearity_MAX);

Kernel Bind(const pb::Add& op, const BindContext& at) { return Launcher(Addition(op, at, op.out())); }

Kernel Bind(const pb::Multiply& op, const BindContext& at) {
  return Launcher(MultiplyArgs{.x = at.Rows(op.x()),
                               .y = at.Like(op.x(), op.y()),
                               .out = at.Like(op.x(), op.out()),
                               .sigmoid = op.sigmoid()});
}

Kernel Bind(const pb::MultiplyBackward& op, const BindContext& at) {
  return Launcher(MultiplyBackwardArgs{.x = at.Rows(op.x()),
                                       .y = at.Like(op.x(), op.y()),
                                       .d_out = at.Like(op.x(), op.d_out()),
                                       .d_x = at.Like(op.x(), op.d_x()),
                                       .d_y = at.Like(op.x(), op.d_y()),
                                       .sigmoid = op.sigmoid()});
}

Kernel Bind(const pb::Activation& op, const BindContext& at) {
  if (const Cast cast = CastOf(op); cast.NeedsSquares()) {
    const Matrix x = CastInput(at, op.x());
    return Launcher(SwigluBlockCastArgs{.x = x,
                                        .row_weights = at.Floats(op.row_weights()),
                                        .result = BlockOutputOf(at, cast, x.rows, x.cols / 2)});
  }
  const auto function = static_cast<Nonlinearity>(op.function());
  if (op.scale() != kNoTensor) {
    return Launcher(ActivationCastArgs{
        .x = CastInput(at, op.x()), .function = function, .result = CastOutput(at.binding(), CastOf(op))});
  }
  return Launcher(ActivationArgs{.x = at.Rows(op.x()),
                                 .out = at.Like(op.x(), op.out()),
                                 .function = function,
                                 .used_rows = at.Ints(op.used_rows()),
                                 .row_weights = at.Floats(op.row_weights())});
}

Kernel Bind(const pb::ActivationBackward& op, const BindContext& at) {
  if (const Cast cast = CastOf(op); cast.NeedsSquares()) {
    const Matrix x = CastInput(at, op.x());
    const int64_t needed = op.row_weights() != kNoTensor ? WeightedCastWorkspaceBytes(x.rows, x.cols / 2) : 0;
    return Launcher(SwigluBlockCastArgs{.x = x,
                                        .d_out = CastInput(at, op.d_out()),
                                        .row_weights = at.Floats(op.row_weights()),
                                        .d_row_weights = at.Floats(op.d_row_weights()),
                                        .workspace = at.Workspace<float>(op.workspace(), needed),
                                        .result = BlockOutputOf(at, cast, x.rows, x.cols)});
  }
  const auto function = static_cast<Nonlinearity>(op.function());
  if (op.scale() != kNoTensor) {
    return Launcher(ActivationCastArgs{.x = CastInput(at, op.x()),
                                       .d_out = CastInput(at, op.d_out()),
                                       .function = function,
                                       .result = CastOutput(at.binding(), CastOf(op))});
  }
  return Launcher(ActivationBackwardArgs{.x = at.Rows(op.x()),
                                         .d_out = at.Like(op.x(), op.d_out()),
                                         .d_x = at.Like(op.x(), op.d_x()),
                                         .function = function,
                                         .used_rows = at.Ints(op.used_rows()),
                                         .row_weights = at.Floats(op.row_weights()),
                                         .d_row_weights = at.Floats(op.d_row_weights())});
}

}  // namespace mplan::gpu
