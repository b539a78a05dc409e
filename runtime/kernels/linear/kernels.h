// Our custom GEMMs, which compete with cuBLASLt's or do what it cannot.
#pragma once

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/experts/row_groups.h"
#include "runtime/kernels/fp8/kernels.h"

namespace mplan::gpu {

// out = column * row + addend, as in the input gradient of a linear layer with one output.
struct OuterProductArgs {
  Matrix column, row, addend, out;
};
void Launch(const OuterProductArgs& args, cudaStream_t stream);

// The others are for Hopper. Every row starts at a multiple of 16 bytes. With groups, `matrix` or `b` stacks
// one for each.

// Of the multiprocessors' time, the share in which they have a tile of such a GEMM to work on.
double BusyShare(int64_t rows, int64_t cols);

// projected = x * transpose(matrix), and out = SwiGLU(projected) times each row's weight. It and its gradient
// apply SwiGLU to one tile while they multiply the next. Without that work they are no faster than cuBLASLt.
struct SwigluGemmArgs {
  Matrix x, matrix, projected, out;
  RowGroups groups;
  const float* row_weights = nullptr;
};
void Launch(const SwigluGemmArgs& args, cudaStream_t stream);

// The same in E4M3, with fast accumulation. The rows come in multiples of 16.
struct SwigluCastGemmArgs {
  Fp8Matrix x, matrix;
  Matrix projected;
  Fp8Output result;
};
void Launch(const SwigluCastGemmArgs& args, cudaStream_t stream);

// d_projected is SwiGLU's gradient, given d_y * matrix as that of its result.
struct SwigluGemmBackwardArgs {
  Matrix d_y, matrix, projected, d_projected;
  RowGroups groups;
  const float* row_weights = nullptr;
  float* d_row_weights = nullptr;
  float* workspace = nullptr;  // With weights, a float for each row and each 256 of the matrix's columns.
};
void Launch(const SwigluGemmBackwardArgs& args, cudaStream_t stream);

// out = a * transpose(b) + bias + addend, in bf16. `b` is E4M3, and so is a blockwise `a`.
struct Fp8GemmArgs {
  Fp8Matrix a, b;
  Matrix bias, addend, out;
  RowGroups groups;
  bool blockwise = false;
  bool fast_accumulation = false;
};
void Launch(const Fp8GemmArgs& args, cudaStream_t stream);

// Of two transposes. `x` is E4M3, and `d_out` is that if blockwise and otherwise E5M2. The total is fp32, or
// without groups and blockwise it may be bf16.
struct Fp8WeightGradientArgs {
  Fp8Matrix d_out, x;
  Matrix total;
  RowGroups groups;
  bool blockwise = false;
  bool accumulate = false;
};
void Launch(const Fp8WeightGradientArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
