// Checksums that a kernel takes of the values in its registers.
#pragma once

#include "runtime/kernels/checksum.h"
#include "runtime/kernels/cuda/chunk.cuh"

namespace mplan::gpu {

// A block ends with atomic additions to the same few words, so there are few blocks and each loops.
inline Grid ChecksumGrid(int64_t items) {
  constexpr unsigned kLeastBlocks = 2048;
  constexpr unsigned kMostTurns = 32;
  Grid grid = FlatGrid(items);
  grid.blocks.x = std::min(grid.blocks.x, kLeastBlocks + grid.blocks.x / kMostTurns);
  return grid;
}

__device__ inline int64_t ThreadsInGridRow() { return int64_t{gridDim.x} * blockDim.x; }

template <int kCount>
class Checksums {
 public:
  __device__ void Add(int which, float value, int64_t column) { sums_[which] += ChecksumTerm(value, column); }

  __device__ void AddTerm(int which, uint64_t term) { sums_[which] += term; }

  // Of a chunk, without the columns from `end` on.
  template <bool kWide>
  __device__ void Add(int which, const Floats& values, int64_t first, int64_t end) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (kWide || first + i < end) Add(which, values[i], first + i);
    }
  }

  // All threads of the block call it.
  __device__ void AddTo(uint64_t* out) const {
    if (out == nullptr) return;
    __shared__ Sum of_warp[kFlatThreads / kWarp][kCount];
#pragma unroll
    for (int which = 0; which < kCount; ++which) {
      Sum sum = sums_[which];
#pragma unroll
      for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) sum += Exchange(sum, lanes);
      if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp][which] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= kCount) return;
    Sum sum = 0;
    for (const auto& sums : of_warp) sum += sums[threadIdx.x];
    atomicAdd(reinterpret_cast<Sum*>(out) + threadIdx.x, sum);
  }

 private:
  using Sum = unsigned long long;  // As atomicAdd takes it.

  Sum sums_[kCount] = {};
};

}  // namespace mplan::gpu
