// Kernels that give each head of each token a few lanes. Its rows are aligned to 16 bytes.
#pragma once

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/warp.cuh"

namespace mplan::gpu {

inline constexpr int kHeadLanes = 8;

// Calls body(col) for each of this lane's chunks.
__device__ void ForOwnCols(int64_t size, const auto& body) {
  for (int col = Lane() % kHeadLanes * kChunk; col < size; col += kHeadLanes * kChunk) body(col);
}

// The whole warp must call it. Lanes that have no head give the size 0.
template <typename T>
__device__ float HeadProduct(const T* a, const T* b, int64_t size) {
  float sum = 0;
  ForOwnCols(size, [&](int col) {
    const Floats x = Unpack(Load<true>(a + col, kChunk));
    const Floats y = Unpack(Load<true>(b + col, kChunk));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum += x[i] * y[i];
  });
#pragma unroll
  for (int lanes = 1; lanes < kHeadLanes; lanes *= 2) sum += Exchange(sum, lanes);
  return sum;
}

}  // namespace mplan::gpu
