#include "runtime/kernels/fp8/cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "runtime/kernels/elementwise/cases.h"
#include "runtime/kernels/fp8/block_cases.h"
#include "runtime/kernels/norm/cases.h"
#include "runtime/kernels/rope/cases.h"
#include "runtime/selftest/kernels/table.h"
#include "schema/fp8_scale.h"
#include "schema/fused_gemm.h"
#include "schema/operands.h"
#include "schema/workspace.h"

namespace mplan {
namespace {

// At these scales, a few of a standard normal's values saturate.
void SetScale(Case& c, auto& op, pb::DType format) {
  op.set_scale(Scalar(c, format == pb::E4M3 ? 0x1p-7F : 0x1p-14F));
  op.set_amax(Scalar(c, 0.25F));
}

TensorId Transposed(Case& c, Shape shape, pb::DType format, Layouts layouts) {
  return layouts.transposed ? c.Poisoned(format, {shape.cols, shape.rows}) : kNoTensor;
}

void SetResults(Case& c, auto& op, Shape shape, pb::DType format, Layouts layouts) {
  SetScale(c, op, format);
  op.set_out(layouts.plain ? c.Poisoned(format, shape) : kNoTensor);
  op.set_transposed(Transposed(c, shape, format, layouts));
}

FusedCast FuseInBothLayouts(Case& c, auto& op, pb::DType format) {
  const TensorId replaced = op.out();
  SetResults(c, op, c.ShapeOf(replaced), format, {});
  return {replaced, format};
}

}  // namespace

TensorId Scalar(Case& c, float value) {
  const TensorId id = c.Poisoned(pb::F32, {1, 1});
  c.Set(id, 0, 0, value);
  return id;
}

pb::Quantize& AddQuantize(Case& c, TensorId x, pb::DType format, Layouts layouts) {
  pb::Quantize& op = *c.AddOp().mutable_quantize();
  op.set_x(x);
  SetResults(c, op, c.ShapeOf(x), format, layouts);
  return op;
}

pb::Transpose& AddTranspose(Case& c, Shape shape) {
  pb::Transpose& op = *c.AddOp().mutable_transpose();
  op.set_x(c.Normal(pb::E4M3, shape));
  op.set_out(Transposed(c, shape, pb::E4M3, {}));
  return op;
}

pb::Gemm& AddFp8Gemm(Case& c, GemmSize size, pb::DType format, pb::DType out_type, Options options) {
  size.transpose_b = true;
  pb::Gemm& op = AddGemm(c, size, out_type, options);
  op.set_a(c.Normal(format, {size.rows, size.depth}));
  op.set_b(c.Normal(pb::E4M3, {size.cols, size.depth}));
  op.set_a_scale(Scalar(c, 0.5F));
  op.set_b_scale(Scalar(c, 0.125F));
  op.set_fast_accumulation(format == pb::E4M3);
  return op;
}

pb::SwigluGemm& AddFp8SwigluGemm(Case& c, GemmSize size, Layouts layouts) {
  pb::SwigluGemm& op = *c.AddOp().mutable_swiglu_gemm();
  op.set_x(c.Normal(pb::E4M3, {size.rows, size.depth}));
  op.set_matrix(c.Normal(pb::E4M3, {2 * size.cols, size.depth}));
  op.set_x_scale(Scalar(c, 0.5F));
  op.set_matrix_scale(Scalar(c, 0.125F));
  op.set_projected(c.Poisoned({size.rows, 2 * size.cols}));
  op.set_workspace(c.Workspace(kGemmWorkspaceBytes));
  SetResults(c, op, {size.rows, size.cols}, pb::E4M3, layouts);
  return op;
}

std::string Fp8SwigluGemmFaults(Device& gpu, const Case& c) {
  const pb::SwigluGemm& fused = c.ops()[0].swiglu_gemm();
  std::string faults = Faults(gpu, c, {.uncompared = {fused.out(), fused.transposed(), fused.amax()}});

  Case both = c;
  pb::Activation& apart = *both.AddOp().mutable_activation() = ActivationOf(fused);
  const Shape projected = c.ShapeOf(fused.projected());
  SetResults(both, apart, {projected.rows, projected.cols / 2}, pb::E4M3, {});
  both.bind = [&](const pb::Op& op, const Binding& binding) {
    return c.bind && op.has_swiglu_gemm() ? c.bind(op, binding) : gpu.Bind(op, binding);
  };
  const Image result = BoundCase(gpu, both).Run();
  const auto compare = [&](std::string_view name, TensorId ours, TensorId expected) {
    if (ours != kNoTensor && both.Values(result, ours) != both.Values(result, expected))
      faults += fmt::format("swiglu_gemm.{} differs from a separate activation's. ", name);
  };
  compare("out", fused.out(), apart.out());
  compare("transposed", fused.transposed(), apart.transposed());
  compare("amax", fused.amax(), apart.amax());
  return faults;
}

void AddScales(Case& c) {
  pb::Fill& fill = *c.AddOp().mutable_fill();
  fill.set_out(c.Poisoned(pb::F32, {300, kFp8ScaleFloats}));
  for (const float value : {1.0F, 3.0F, 0.0F, 224.0F, 2.0F, 1.0F, 900.0F, 3584.0F, 4.0F, 0.0F, 7.0F, 224.0F})
    fill.add_values(value);
  c.AddOp().mutable_update_scales()->set_scales(fill.out());
}

FusedCast FuseCast(Case& c, pb::Norm& op) {
  const FusedCast cast{op.out(), pb::E4M3};
  SetScale(c, op, cast.format);
  op.set_out(c.Poisoned(cast.format, c.ShapeOf(cast.replaced)));
  return cast;
}

FusedCast FuseCast(Case& c, pb::ActivationBackward& op) {
  const FusedCast cast{op.d_x(), pb::E5M2};
  SetScale(c, op, cast.format);
  op.set_d_x(c.Poisoned(cast.format, c.ShapeOf(cast.replaced)));
  op.set_transposed(Transposed(c, c.ShapeOf(cast.replaced), cast.format, {}));
  return cast;
}

FusedCast FuseCast(Case& c, pb::Activation& op) { return FuseInBothLayouts(c, op, pb::E4M3); }
FusedCast FuseCast(Case& c, pb::Rope& op) { return FuseInBothLayouts(c, op, pb::E5M2); }

std::string FusionFaults(Device& gpu, const Case& c) {
  BoundCase bound(gpu, c);
  std::string faults = FallbackOf(bound);
  const Image result = bound.Run(/*as_graph=*/faults.empty());
  const pb::Op& fused = c.ops()[0];
  const pb::Quantize& cast = c.ops()[2].quantize();
  for (const Operand& operand : Operands(fused)) {
    const std::string_view name = operand.name();
    TensorId expected = name == "out" || name == "d_x" ? cast.out() : kNoTensor;
    if (name == "transposed") expected = cast.transposed();
    if (name == "amax") expected = cast.amax();
    if (expected != kNoTensor && c.Values(result, operand.tensor) != c.Values(result, expected))
      faults += fmt::format("{}.{} differs from a separate cast's. ", KindName(fused), name);
  }
  return faults;
}

namespace {

void Casts(Case& c) {
  for (const pb::DType format : {pb::E4M3, pb::E5M2}) AddQuantize(c, c.Normal(kRows), format);
  AddTranspose(c, kRows);
  AddScales(c);
}

void Fp8Gemms(Case& c) {
  AddFp8Gemm(c, {512, 1024, 768}, pb::E4M3, pb::BF16, kEverything);
  AddFp8Gemm(c, {48, 176, 80}, pb::E5M2, pb::BF16);
}

// Several tiles for each block.
void HopperSwigluGemm(Case& c) {
  UseCustomGemms(c);
  AddFp8SwigluGemm(c, {2608, 1712, 144});
}

void FusedRope(Case& c) {
  pb::Rope& op = AddRope(c, {72, 640}, 3, 128, {});
  op.set_inverse(true);
  AddFusedAndApart(c, op);
}

KernelCheck InFp8(std::string_view name, void (*build)(Case&), decltype(KernelCheck::judge) judge) {
  return {name, {pb::BF16}, build, std::move(judge), KernelCheck::Needs::kFp8};
}

}  // namespace

Checks Fp8Checks() {
  Checks checks = {
      InFp8("FP8 casts", Casts, Expecting({})),
      InFp8("FP8 GEMMs", Fp8Gemms, Expecting({})),
      // Hopper's FP8 tensor cores keep about 14 bits of a sum, so an fp32 result is good to only 1e-3.
      InFp8(
          "FP8 weight gradients", [](Case& c) { AddFp8Gemm(c, {48, 176, 80}, pb::E5M2, pb::F32); },
          Expecting({.slack = 100})),
      InFp8(
          "FP8 norms", [](Case& c) { AddFusedAndApart(c, AddNorm(c, kRows, {.addend = true})); },
          FusionFaults),
      InFp8(
          "FP8 activations", [](Case& c) { AddFusedAndApart(c, AddActivation(c, kRows, pb::SWIGLU)); },
          FusionFaults),
      InFp8(
          "FP8 activation gradients",
          [](Case& c) { AddFusedAndApart(c, AddActivationBackward(c, kRows, pb::SWIGLU, {})); },
          FusionFaults),
      InFp8("FP8 rotary gradients", FusedRope, FusionFaults),
      InFp8(
          "FP8 GEMMs with SwiGLU", [](Case& c) { AddFp8SwigluGemm(c, {304, 336, 208}); },
          Fp8SwigluGemmFaults),
      {"Hopper's FP8 GEMMs with SwiGLU",
       {pb::BF16},
       HopperSwigluGemm,
       Fp8SwigluGemmFaults,
       KernelCheck::Needs::kHopper},
  };
  std::ranges::move(BlockChecks(), std::back_inserter(checks));
  return checks;
}

}  // namespace mplan
