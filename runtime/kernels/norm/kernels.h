// RMSNorm and LayerNorm, of whole rows and of the heads of queries and keys.
#pragma once

#include "runtime/kernels/elementwise/kernels.h"
#include "schema/kernel_limits.h"

namespace mplan::gpu {

struct NormArgs {
  AddArgs add;  // Without an `out`, only its `x` counts.
  Matrix weight, bias, out;
  float* stats;
  bool layer_norm;
  float epsilon;
  float gain_offset;          // Added to each weight: 1 in a zero-centred norm.
  const float* mean_squares;  // Of the whole rows, if other ranks have some of their columns.
};
void Launch(const NormArgs& args, cudaStream_t stream);

// The result is E4M3, and is not transposed.
struct NormCastArgs {
  NormArgs norm;
  Fp8Output result;
};
void Launch(const NormCastArgs& args, cudaStream_t stream);

struct NormBackwardArgs {
  Matrix d_out, x, weight, addend, d_x;
  const float* stats;
  float* d_weight;
  float* d_bias;
  float* workspace;
  bool layer_norm;
  bool accumulate;
  float gain_offset;
  const float* mean_products;
};
void Launch(const NormBackwardArgs& args, cudaStream_t stream);

struct RowDotArgs {
  Matrix x, y, weight;
  float* out;
  float gain_offset;  // An absent weight is zero.
  float factor;
};
void Launch(const RowDotArgs& args, cudaStream_t stream);

// A launch of the QK norm takes one run of heads, and leaves the other columns alone.
struct NormedHeads {
  Matrix x, weight;  // The weight is as wide as a head.
  int64_t first_col;
  int heads;
  bool layer_norm;
  float epsilon;
  float gain_offset;
  Matrix table;  // With it, RoPE follows. Each half of its rows has whole chunks.
  const int32_t* positions;
};

struct HeadNormArgs {
  NormedHeads in;
  Matrix bias, out;
};
void Launch(const HeadNormArgs& args, cudaStream_t stream);

struct HeadNormBackwardArgs {
  NormedHeads in;
  Matrix d_out, d_x;
  float* d_weight;
  float* d_bias;
  float* workspace;
  bool accumulate;
};
void Launch(const HeadNormBackwardArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
