// What the definitions of ops that read or write FP8 share.
#pragma once

#include <initializer_list>
#include <string>

#include "schema/casts.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {

pb::DType FormatOf(const Cast& cast, const Context& c);

// `uncast` is what `out` must be without a cast.
void CheckResult(const Checker& c, const Cast& cast, const Dims& uncast);

// Appends the cast's results, if its rows are sorted by expert.
Routed WithResults(Routed routed, const Cast& cast);

// Empty if the kernels that read or write FP8 can load and store these operands.
std::string CastReason(const Context& c, std::initializer_list<TensorId> operands);

// Checks the scale of an FP8 value with a row for each token, which may be one number or blockwise.
void CheckTokenScale(const Checker& c, TensorId x, TensorId scale);

// Checks the types and the scales of an FP8 GEMM's operands. `b` may stack several matrices.
struct Fp8Operands {
  TensorId a = kNoTensor;
  TensorId b = kNoTensor;
  TensorId a_scale = kNoTensor;
  TensorId b_scale = kNoTensor;
  pb::Scaling scaling = pb::PER_TENSOR;
  double matrices = 1;
};
void CheckFp8Operands(const Checker& c, const Fp8Operands& operands);

}  // namespace mplan::definitions
