// The instructions that tile.cuh needs and CUDA C++ has no name for. Ampere and all later GPUs have them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace mplan::gpu::ptx {

// All that the launch asked for. The kernel must declare no other.
__device__ inline std::byte* SharedMemory() {
  extern __shared__ __align__(1024) std::byte tile_memory[];
  return tile_memory;
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy from global to shared memory. Unless `present`, it reads nothing and writes zeros.
template <int kBytes>
__device__ void StartCopy(void* to, const void* from, bool present) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)), "l"(from),
                 "r"(present ? 16 : 0));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(SharedAddress(to)), "l"(from),
                 "n"(kBytes), "r"(present ? kBytes : 0));
  }
}

// Makes a group of the copies that this thread has started since the last one.
__device__ inline void GroupCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeft>
__device__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

// Like __syncthreads, but warps may reach it from different places in the code.
template <int kThreads>
__device__ void Barrier() {
  asm volatile("barrier.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// Four matrices of 8 x 8, a word of each. Lane l points at row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ void LoadMatrices(uint32_t* words, const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

__device__ inline uint32_t TransposeMatrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Adds a warp's a [16, 16] times b [16, 8] to its sums.
template <typename T>
__device__ void MultiplyAdd(float* sums, const uint32_t* a, const uint32_t* b) {
#define MPLAN_MMA(types)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, __half>) {
    MPLAN_MMA("f16.f16");
  } else {
    MPLAN_MMA("bf16.bf16");
  }
#undef MPLAN_MMA
}

// One instruction, which flushes subnormal results to zero.
__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace mplan::gpu::ptx
