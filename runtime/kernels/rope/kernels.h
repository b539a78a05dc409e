// Rotary positions.
#pragma once

#include "runtime/kernels/fp8/kernels.h"

namespace mplan::gpu {

struct RopeTableArgs {
  Matrix out;
  const float* frequencies;
  float amplitude;
};
void Launch(const RopeTableArgs& args, cudaStream_t stream);

struct RopeArgs {
  Matrix x, table, out;
  const int32_t* positions;
  int heads;
  bool inverse;
  int head_size;  // The table's width, or more.
};
void Launch(const RopeArgs& args, cudaStream_t stream);

// Rows hold whole heads, which turn in full and have a multiple of 16 columns. The result is E5M2.
struct RopeCastArgs {
  RopeArgs rope;
  Fp8Output result;
};
void Launch(const RopeCastArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
