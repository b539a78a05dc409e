#pragma once

#include "runtime/kernels/linear/cases.h"
#include "runtime/selftest/kernels/compare.h"

namespace mplan {

struct Layouts {
  bool plain = true;
  bool transposed = true;
};

// One f32: a delayed scale, or an amax.
TensorId Scalar(Case& c, float value);

pb::Quantize& AddQuantize(Case& c, TensorId x, pb::DType format, Layouts layouts = {});
pb::Transpose& AddTranspose(Case& c, Shape shape);

// `a` has that format, and `b` is E4M3.
pb::Gemm& AddFp8Gemm(Case& c, GemmSize size, pb::DType format, pb::DType out_type, Options options = {});

pb::SwigluGemm& AddFp8SwigluGemm(Case& c, GemmSize size, Layouts layouts = {});
// Of a case with one such op. Its product must be the reference's, and its casts must have the bits that the
// activation's own kernel makes of that product.
std::string Fp8SwigluGemmFaults(Device& gpu, const Case& c);

// Fills a table of scales, and updates it.
void AddScales(Case& c);

struct FusedCast {
  TensorId replaced;  // The op's former result.
  pb::DType format;
};

// Fuses a cast into one of the case's ops.
FusedCast FuseCast(Case& c, pb::Norm& op);
FusedCast FuseCast(Case& c, pb::Activation& op);
FusedCast FuseCast(Case& c, pb::ActivationBackward& op);
FusedCast FuseCast(Case& c, pb::Rope& op);

// Fuses a cast into the case's only op, and follows it with a copy that has none, and a Quantize of that.
void AddFusedAndApart(Case& c, auto& producer) {
  const pb::Op plain = c.ops()[0];
  c.AddOp() = plain;
  const FusedCast cast = FuseCast(c, producer);
  AddQuantize(c, cast.replaced, cast.format);
}

// Of a case from AddFusedAndApart. A reference's last bit can fall the other way, which FP8 would magnify. So
// the fused kernel must give the bits of the plain one, which has its own case, followed by a Quantize.
std::string FusionFaults(Device& gpu, const Case& c);

}  // namespace mplan
