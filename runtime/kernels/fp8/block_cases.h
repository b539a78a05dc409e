// Cases of blockwise FP8, and of FP8 for experts.
#pragma once

#include "runtime/kernels/experts/cases.h"
#include "runtime/selftest/kernels/table.h"

namespace mplan {

// What a cast takes and makes. Without blocks, it has a delayed scale.
struct CastKind {
  bool blockwise = false;
  bool of_gradient = false;
  TensorId offsets = kNoTensor;
  int64_t matrices = 0;
};

// Both layouts.
pb::Quantize& AddBlockQuantize(Case& c, TensorId x, const CastKind& kind);
// Of a cast's `out`. With `tokens`, of those rows in the groups of `offsets`.
pb::Transpose& AddBlockTranspose(Case& c, const pb::Quantize& cast, TensorId offsets = kNoTensor,
                                 TensorId tokens = kNoTensor);

// SwiGLU, or its gradient, on weighted rows in groups, with a cast in the same kernel.
void AddSwigluCast(Case& c, const GroupedSize& size, const CastKind& kind);

// Each casts its operands, and ends with the GEMM. With tokens, the first gathers them.
pb::GroupedGemm& AddFp8GroupedGemm(Case& c, const GroupedSize& size, const CastKind& kind,
                                   Options options = {});
pb::GroupedWeightGradient& AddFp8GroupedWeightGradient(Case& c, const GroupedSize& size, bool blockwise,
                                                       Options options = {});

// The forward GEMM of a dense layer, and its weight's gradient in `type`.
void AddBlockwiseGemm(Case& c, Shape x, int64_t outputs, Options options = {});
void AddBlockwiseWeightGradient(Case& c, Shape x, int64_t outputs, pb::DType type);

// Hopper's FP8 tensor cores keep about 14 bits of a block's sum, so an fp32 result is judged as one in bf16.
std::string Fp8GemmFaults(Device& gpu, const Case& c);

Checks BlockChecks();

}  // namespace mplan
