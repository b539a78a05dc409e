// Casts to FP8, and their scales. Every kernel that writes FP8 takes inputs that are bf16, contiguous and
// aligned to 16 bytes, with whole multiples of eight columns; and of eight rows, where they are transposed.
#pragma once

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/experts/row_groups.h"
#include "schema/fp8_scale.h"

namespace mplan::gpu {

struct Fp8Matrix {
  const uint8_t* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  const float* scales = nullptr;  // One, or one for each block.
  bool is_e5m2 = false;
};

// Either layout may be absent, and the amax too.
struct Fp8Output {
  uint8_t* out = nullptr;
  uint8_t* transposed = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  const float* scale = nullptr;
  float* amax = nullptr;
  bool is_e5m2 = false;
};

struct QuantizeArgs {
  Matrix x;
  Fp8Output result;
};
void Launch(const QuantizeArgs& args, cudaStream_t stream);

struct TransposeArgs {
  const uint8_t* x;
  Fp8Output result;
};
void Launch(const TransposeArgs& args, cudaStream_t stream);

// A cast that goes through squares of 128, as block scales and groups of rows need. schema/fp8_blocks.h has
// the layouts.
struct BlockOutput {
  Fp8Output cast;  // Without its `scale`, it is blockwise. Its `rows` are without the groups' padding.
  float* out_scales = nullptr;
  float* transposed_scales = nullptr;
  RowGroups groups;
  int matrices = 0;
};

struct BlockQuantizeArgs {
  Matrix x;
  BlockOutput result;
};
void Launch(const BlockQuantizeArgs& args, cudaStream_t stream);

// It is blockwise if `x` has scales.
struct BlockTransposeArgs {
  Fp8Matrix x;
  BlockOutput result;
};
void Launch(const BlockTransposeArgs& args, cudaStream_t stream);

// SwiGLU, or with `d_out` its backward pass. Blockwise, that needs halves of whole blocks.
struct SwigluBlockCastArgs {
  Matrix x, d_out;
  const float* row_weights;
  float* d_row_weights;
  float* workspace;
  BlockOutput result;
};
void Launch(const SwigluBlockCastArgs& args, cudaStream_t stream);

struct UpdateScalesArgs {
  Fp8Scale* scales;
  int64_t count;
};
void Launch(const UpdateScalesArgs& args, cudaStream_t stream);

// Random bytes that are finite in both formats, for timing GEMMs.
struct Fp8NoiseArgs {
  std::byte* out;
  int64_t count;
  uint64_t key;
};
void Launch(const Fp8NoiseArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
