// The kernels that write FP8. Their inputs are bf16, contiguous and aligned to 16 bytes, with whole
// multiples of eight columns; and of eight rows, where they are transposed.
#pragma once

#include "runtime/kernels/cuda/kernels.h"
#include "schema/fp8_scale.h"

namespace mplan::gpu {

// Either layout may be absent, and the maximum too.
struct Fp8Output {
  uint8_t* out = nullptr;
  uint8_t* transposed = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  const float* unit = nullptr;
  float* maximum = nullptr;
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

// With `d_out`, the activation's backward pass.
struct ActivationCastArgs {
  Matrix x, d_out;
  Nonlinearity function;
  Fp8Output result;
};
void Launch(const ActivationCastArgs& args, cudaStream_t stream);

// The result is E4M3, and is not transposed.
struct NormCastArgs {
  NormArgs norm;
  Fp8Output result;
};
void Launch(const NormCastArgs& args, cudaStream_t stream);

// Rows hold whole heads, which turn in full and have a multiple of 16 columns. The result is E5M2.
struct RopeCastArgs {
  RopeArgs rope;
  Fp8Output result;
};
void Launch(const RopeCastArgs& args, cudaStream_t stream);

struct UpdateScalesArgs {
  Fp8Scale* scales;
  int64_t count;
};
void Launch(const UpdateScalesArgs& args, cudaStream_t stream);

struct FillArgs {
  float* out;
  int64_t count;
  const float* values;
  int64_t period;
};
void Launch(const FillArgs& args, cudaStream_t stream);

// Random bytes that are finite in both formats, for timing products.
struct Fp8NoiseArgs {
  std::byte* out;
  int64_t count;
  uint64_t key;
};
void Launch(const Fp8NoiseArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
