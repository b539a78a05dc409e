// The FP8 ops, for a bf16 case.
#pragma once

#include "runtime/selftest/kernels/ops.h"

namespace mplan {

struct Layouts {
  bool plain = true;
  bool transposed = true;
};

pb::Quantize& AddQuantize(Case& c, TensorId x, pb::DType format, Layouts layouts = {});
pb::Transpose& AddTranspose(Case& c, Shape shape);
// Fuses a cast into the case's last op: a Norm, an Activation or an ActivationBackward.
void FuseCast(Case& c, Layouts layouts = {});
// `a` has that format, and `b` is E4M3.
pb::Gemm& AddFp8Gemm(Case& c, GemmSize size, pb::DType format, pb::DType out_type, Options options = {});

// Fills a table of scales, and updates it.
void AddScales(Case& c);
// Follows the case's only op with a copy that has a fused cast, and then with a Quantize of its own result.
void AddFusedAndApart(Case& c);

}  // namespace mplan
