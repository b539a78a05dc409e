#include "runtime/selftest/kernels/fp8_ops.h"

#include "schema/fp8_scale.h"

namespace mplan {
namespace {

TensorId Scalar(Case& c, float value) {
  const TensorId id = c.Poisoned(pb::F32, {1, 1});
  c.Set(id, 0, 0, value);
  return id;
}

Shape ShapeOf(const Case& c, TensorId id) {
  return {static_cast<int64_t>(c.tensor(id).rows()), static_cast<int64_t>(c.tensor(id).cols())};
}

// In these units, a few of a standard normal's values saturate.
void SetScale(Case& c, auto& op, pb::DType format) {
  op.set_unit(Scalar(c, format == pb::E4M3 ? 0x1p-7F : 0x1p-14F));
  op.set_maximum(Scalar(c, 0.25F));
}

TensorId Transposed(Case& c, Shape shape, pb::DType format, Layouts layouts) {
  return layouts.transposed ? c.Poisoned(format, {shape.cols, shape.rows}) : kNoTensor;
}

void SetResults(Case& c, auto& op, Shape shape, pb::DType format, Layouts layouts) {
  SetScale(c, op, format);
  op.set_out(layouts.plain ? c.Poisoned(format, shape) : kNoTensor);
  op.set_transposed(Transposed(c, shape, format, layouts));
}

TensorId ResultOf(const pb::Op& op) {
  if (op.has_norm()) return op.norm().out();
  if (op.has_rope()) return op.rope().out();
  return op.has_activation() ? op.activation().out() : op.activation_backward().d_x();
}

}  // namespace

pb::Quantize& AddQuantize(Case& c, TensorId x, pb::DType format, Layouts layouts) {
  pb::Quantize& op = *c.AddOp().mutable_quantize();
  op.set_x(x);
  SetResults(c, op, ShapeOf(c, x), format, layouts);
  return op;
}

pb::Transpose& AddTranspose(Case& c, Shape shape) {
  pb::Transpose& op = *c.AddOp().mutable_transpose();
  op.set_x(c.Normal(pb::E4M3, shape));
  op.set_out(Transposed(c, shape, pb::E4M3, {}));
  return op;
}

void FuseCast(Case& c, Layouts layouts) {
  pb::Op& last = *c.program().mutable_blocks(0)->mutable_ops()->rbegin();
  if (last.has_norm()) {
    SetScale(c, *last.mutable_norm(), pb::E4M3);
    last.mutable_norm()->set_out(c.Poisoned(pb::E4M3, ShapeOf(c, last.norm().out())));
  } else if (last.has_activation()) {
    SetResults(c, *last.mutable_activation(), ShapeOf(c, last.activation().out()), pb::E4M3, layouts);
  } else if (last.has_rope()) {
    SetResults(c, *last.mutable_rope(), ShapeOf(c, last.rope().out()), pb::E5M2, layouts);
  } else {
    pb::ActivationBackward& op = *last.mutable_activation_backward();
    const Shape shape = ShapeOf(c, op.d_x());
    SetScale(c, op, pb::E5M2);
    op.set_d_x(c.Poisoned(pb::E5M2, shape));
    op.set_transposed(Transposed(c, shape, pb::E5M2, layouts));
  }
}

pb::Gemm& AddFp8Gemm(Case& c, GemmSize size, pb::DType format, pb::DType out_type, Options options) {
  size.transpose_b = true;
  pb::Gemm& op = AddGemm(c, size, out_type, options);
  op.set_a(c.Normal(format, {size.rows, size.depth}));
  op.set_b(c.Normal(pb::E4M3, {size.cols, size.depth}));
  op.set_a_unit(Scalar(c, 0.5F));
  op.set_b_unit(Scalar(c, 0.125F));
  op.set_fast_sums(format == pb::E4M3);
  return op;
}

void AddScales(Case& c) {
  pb::Fill& fill = *c.AddOp().mutable_fill();
  fill.set_out(c.Poisoned(pb::F32, {300, kFp8ScaleFloats}));
  for (const float value : {1.0F, 3.0F, 0.0F, 224.0F, 2.0F, 1.0F, 900.0F, 3584.0F, 4.0F, 0.0F, 7.0F, 224.0F})
    fill.add_values(value);
  c.AddOp().mutable_update_scales()->set_scales(fill.out());
}

void AddFusedAndApart(Case& c) {
  const pb::Op producer = c.ops()[0];
  c.AddOp() = producer;
  FuseCast(c);
  AddQuantize(c, ResultOf(producer), c.tensor(ResultOf(c.ops()[1])).dtype());
}

}  // namespace mplan
