// Chunks of what an update keeps in fp32 or in bf16.
#pragma once

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/update/rounding.h"

namespace mplan::gpu {

template <bool kWide>
__device__ Floats LoadKept(const Matrix& flat, int64_t first) {
  return flat.type == Type::kF32 ? Unpack(Load<float, kWide>(flat, 0, first))
                                 : Unpack(Load<__nv_bfloat16, kWide>(flat, 0, first));
}

template <bool kWide>
__device__ void StoreKept(const Matrix& flat, int64_t first, Floats values, uint64_t seed, int64_t update,
                          Rounded what) {
  static_assert(kChunk == kRoundingGroup);
  if (flat.type == Type::kF32) return Store<float, kWide>(flat, 0, first, values);
  const RandomBits noise = RoundingNoise(seed, update, what, first / kChunk);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = RoundStochastically(values[i], noise, i);
  Store<__nv_bfloat16, kWide>(flat, 0, first, values);
}

}  // namespace mplan::gpu
