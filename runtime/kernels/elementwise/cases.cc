#include "runtime/kernels/elementwise/cases.h"

#include "runtime/selftest/kernels/table.h"

namespace mplan {
namespace {

// Wide enough that a clamp has work to do.
TensorId ActivationInput(Case& c, Shape out, pb::Nonlinearity function) {
  return c.Normal(c.dtype, {out.rows, IsGated(function) ? 2 * out.cols : out.cols}, 0,
                  function == pb::CLAMPED_SWIGLU ? 5 : 2);
}

}  // namespace

pb::Add& AddAdd(Case& c, Shape shape, Options options) {
  pb::Add& op = *c.AddOp().mutable_add();
  SetAddition(c, op, shape, options);
  op.set_out(options.in_place ? op.x() : c.Poisoned(shape));
  return op;
}

pb::Multiply& AddMultiply(Case& c, Shape shape, int64_t y_cols, Options options) {
  pb::Multiply& op = *c.AddOp().mutable_multiply();
  op.set_x(c.Normal(shape));
  op.set_y(c.Normal({shape.rows, y_cols}));
  op.set_out(options.in_place ? op.x() : c.Poisoned(shape));
  return op;
}

pb::MultiplyBackward& AddMultiplyBackward(Case& c, Shape shape, int64_t y_cols, Options options) {
  pb::MultiplyBackward& op = *c.AddOp().mutable_multiply_backward();
  op.set_x(c.Normal(shape));
  op.set_y(c.Normal({shape.rows, y_cols}));
  op.set_d_out(c.Normal(shape));
  op.set_d_x(options.in_place ? op.d_out() : c.Poisoned(shape));
  op.set_d_y(c.Poisoned({shape.rows, y_cols}));
  return op;
}

pb::Activation& AddActivation(Case& c, Shape shape, pb::Nonlinearity function) {
  pb::Activation& op = *c.AddOp().mutable_activation();
  op.set_x(ActivationInput(c, shape, function));
  op.set_out(c.Poisoned(shape));
  op.set_function(function);
  return op;
}

pb::ActivationBackward& AddActivationBackward(Case& c, Shape shape, pb::Nonlinearity function,
                                              Options options) {
  pb::ActivationBackward& op = *c.AddOp().mutable_activation_backward();
  op.set_x(ActivationInput(c, shape, function));
  op.set_d_out(c.Normal(shape));
  op.set_d_x(options.in_place ? op.x() : c.Poisoned(c.ShapeOf(op.x())));
  op.set_function(function);
  return op;
}

namespace {

void Gates(Case& c) {
  for (const int64_t y_cols : {kRows.cols, int64_t{1}}) {
    for (const bool sigmoid : {false, true}) {
      AddMultiply(c, kRows, y_cols, {.in_place = sigmoid}).set_sigmoid(sigmoid);
      AddMultiplyBackward(c, kRows, y_cols, {.in_place = sigmoid}).set_sigmoid(sigmoid);
    }
  }
}

void Activations(Case& c) {
  for (const pb::Nonlinearity function : kNonlinearities) {
    AddActivation(c, kRows, function);
    AddActivationBackward(c, kRows, function, {});
    LimitRows(c, AddActivation(c, kRows, function), 33);
    LimitRows(c, AddActivationBackward(c, kRows, function, {.in_place = true}), 33);
  }
}

}  // namespace

Checks ElementwiseChecks() {
  return {
      {"additions", kAllTypes, [](Case& c) { AddAdd(c, kRows, kEverything); }},
      {"multiplications", kAllTypes, Gates},
      {"activations", kAllTypes, Activations},
  };
}

}  // namespace mplan
