#pragma once

#include <array>

#include "runtime/selftest/kernels/case.h"

namespace mplan {

inline constexpr int64_t kGlobalPositionBound = int64_t{1} << 40;

inline void SetDropout(pb::Dropout& dropout, float probability) {
  dropout.set_probability(probability);
  dropout.set_key(0x0123456789ABCDEF);
}

// Add and Norm share these fields.
template <typename Op>
void SetAddition(Case& c, Op& op, Shape shape, Options options) {
  op.set_x(c.Normal(c.dtype, shape, 0.5));
  if (options.bias) op.set_x_bias(c.Normal({1, shape.cols}));
  if (options.addend) op.set_residual(c.Normal(shape));
  if (options.dropout == 0) return;
  op.set_global_positions(c.Ids(pb::I64, shape.rows, kGlobalPositionBound));
  SetDropout(*op.mutable_dropout(), options.dropout);
}

pb::Add& AddAdd(Case& c, Shape shape, Options options);

// `y_cols` is the shape's, or 1.
pb::Multiply& AddMultiply(Case& c, Shape shape, int64_t y_cols, Options options = {});
pb::MultiplyBackward& AddMultiplyBackward(Case& c, Shape shape, int64_t y_cols, Options options = {});

inline constexpr std::array kNonlinearities = {pb::SWIGLU, pb::GELU, pb::GELU_TANH, pb::GEGLU,
                                               pb::CLAMPED_SWIGLU};

// The shape is that of the activation's output.
pb::Activation& AddActivation(Case& c, Shape shape, pb::Nonlinearity function);
pb::ActivationBackward& AddActivationBackward(Case& c, Shape shape, pb::Nonlinearity function,
                                              Options options);

// Gives the case's last op, an activation in either direction, a count of rows on the device.
void LimitRows(Case& c, auto& op, int64_t count) {
  op.set_used_rows(c.Poisoned(pb::I32, {1, 1}));
  c.Set(op.used_rows(), 0, 0, static_cast<double>(count));
  c.AllowSpareRows();
}

}  // namespace mplan
