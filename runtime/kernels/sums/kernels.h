// Sums over rows, sums of squares, and checksums.
#pragma once

#include "runtime/kernels/cuda/matrix.h"

namespace mplan::gpu {

// The second stage of a column sum: out = weight * the sum of the partial rows.
struct SumPartialsArgs {
  const float* partials;
  int64_t rows;
  int64_t cols;
  float* out;
  float weight;
  bool accumulate;
};
void Launch(const SumPartialsArgs& args, cudaStream_t stream);

struct ColumnSumArgs {
  Matrix x;
  float* out;
  float* workspace;
  float weight;
  bool accumulate;
  const int32_t* offsets = nullptr;  // With them, each group of rows has its own row of `out`.
  int groups = 1;
};
void Launch(const ColumnSumArgs& args, cudaStream_t stream);

struct SumSquaresArgs {
  const void* x;
  Type type;
  int64_t count;
  float* out;
  double* workspace;
  float weight;
  bool accumulate;
};
void Launch(const SumSquaresArgs& args, cudaStream_t stream);

struct ChecksumArgs {
  Matrix x;
  uint64_t* out;
};
void Launch(const ChecksumArgs& args, cudaStream_t stream);

struct RemainderChecksumArgs {
  const int16_t* remainders;
  int64_t count;
  uint64_t* out;
};
void Launch(const RemainderChecksumArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
