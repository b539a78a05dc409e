// How a warp group of main_loop.cuh multiplies a tile's boxes.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <utility>

#include "runtime/kernels/linear/sm90/walks.cuh"

namespace mplan::gpu::sm90 {

namespace gmma = cute::SM90::GMMA;

// An instruction takes 32 bytes of each row, or 16 rows.
inline constexpr int kInstructions = 4;

// Describes one instruction's part of an operand that starts at `box`, in units of 16 bytes.
template <Major kMajor>
__device__ uint64_t Describe(const std::byte* box, int part) {
  constexpr int kPartBytes = (kMajor == Major::K ? kRowBytes : kBoxBytes) / kInstructions;
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B128);
  descriptor.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : kBoxBytes / 16;
  descriptor.bitfield.stride_byte_offset_ = 8 * kRowBytes / 16;
  descriptor.reg32_[0] += (ptx::SharedAddress(box) & 0x3FFFF) / 16 + part * kPartBytes / 16;
  return descriptor;
}

// Starts to add a box of a times some of b to the sums, or to replace them by that.
template <typename Instruction, Major kMajorA, Major kMajorB, size_t kCount>
__device__ void StartStep(const std::byte* a, const std::byte* b, bool adds, float (&sums)[kCount]) {
  cute::warpgroup_arrive();
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
#pragma unroll
    for (int part = 0; part < kInstructions; ++part) {
      Instruction::fma(Describe<kMajorA>(a, part), Describe<kMajorB>(b, part), sums[kIndices]...,
                       adds || part > 0 ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
    }
  }(std::make_index_sequence<kCount>());
  cute::warpgroup_commit_batch();
}

template <size_t kCount>
__device__ void AwaitSums(float (&sums)[kCount]) {
  cute::warpgroup_wait<0>();
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

// The tensor cores keep the whole sum. between() runs while they work.
template <typename Instruction, Major kMajorA, Major kMajorB>
struct WholeSums {
  static constexpr bool kLeavesWarpsIdle = true;

  __device__ void Sum(Stages& stages, int steps, Sums& sums, const auto& between) const {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      stages.Await();
      StartStep<Instruction, kMajorA, kMajorB>(stages.a(), stages.b(), step > 0, sums);
      cute::warpgroup_wait<1>();
      if (step > 0) stages.Release();
      stages.Advance();
      between();
    }
    AwaitSums(sums);
    stages.Release();
  }
};

template <typename T, Major kMajorA, Major kMajorB>
using HalfSums = WholeSums<
    std::conditional_t<std::is_same_v<T, __half>, gmma::MMA_64x256x16_F32F16F16_SS<kMajorA, kMajorB>,
                       gmma::MMA_64x256x16_F32BF16BF16_SS<kMajorA, kMajorB>>,
    kMajorA, kMajorB>;

// FP8 with fast accumulation, and a scale for each operand.
struct FastFp8Sums : WholeSums<gmma::MMA_64x256x32_F32E4M3E4M3_SS_TN<>, Major::K, Major::K> {
  __device__ void Sum(Stages& stages, int steps, Sums& sums, const auto& between) const {
    const float scale = *a_scale * *b_scale;
    WholeSums::Sum(stages, steps, sums, between);
#pragma unroll
    for (float& sum : sums) sum *= scale;
  }

  const float* a_scale;
  const float* b_scale;
};

// An operand's scales. With strides of 0, one serves all of it.
struct ScaleTable {
  const float* data;
  int step_stride = 0;
  int index_stride = 0;
  int last_index = 0;

  __device__ int Offset(int index, int step) const {
    return min(index, last_index) * index_stride + step * step_stride;
  }
};

// FP8's tensor cores keep only about 14 bits of a sum. So each step's product, half a tile at a time, is
// scaled and added to sums in fp32. Each row of a has its own scales. So has each row of b with `kEachOfB`,
// and otherwise each 128 of them.
template <typename Instruction, bool kEachOfB>
struct PromotedSums {
  static constexpr bool kLeavesWarpsIdle = false;
  static constexpr int kHalves = 2;
  static constexpr int kEach = std::extent_v<Sums> / kHalves;

  __device__ void Sum(Stages& stages, int steps, Sums& sums, const Tile& tile, int row,
                      const int32_t* tokens) const {
    int of_a[2], of_b[kHalves];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = min(row + Lane() / 4 + 8 * i, tile.row_end - 1);
      of_a[i] = a.Offset(tokens != nullptr ? tokens[own] : own, tile.first);
      of_b[i] = b.Offset(kEachOfB ? 0 : tile.group * squares_each + tile.col / kFp8Block + i, tile.first);
    }
    // Each step's scales are fetched during the one before.
    float next_a[2], next_b[kHalves];
    auto* const staged = reinterpret_cast<float*>(stages.staging());
    const auto fetch = [&](int step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        next_a[i] = a.data[of_a[i] + step * a.step_stride];
        if constexpr (kEachOfB) {
          const int col = i * kFp8Block + Lane() * 4;
          const bool exists = tile.col + col <= b.last_index;
          ptx::StartCopy<16>(staged + step % 2 * kTileCols + col,
                             b.data + of_b[i] + step * b.step_stride + (exists ? tile.col + col : 0), exists);
        } else {
          next_b[i] = b.data[of_b[i] + step * b.step_stride];
        }
      }
    };
    fetch(0);
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      float product[kEach];
      float now_a[2], now_b[kHalves];
      stages.Await();
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        StartStep<Instruction, Major::K, Major::K>(stages.a(), stages.b() + half * 2 * kBoxBytes, false,
                                                   product);
        if (half == 0) {
          if constexpr (kEachOfB) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            __syncwarp();
          }
#pragma unroll
          for (int i = 0; i < 2; ++i) now_a[i] = next_a[i], now_b[i] = kEachOfB ? 1 : next_b[i];
          if (step + 1 < steps) fetch(step + 1);
        }
        AwaitSums(product);
        if (half + 1 == kHalves) {
          stages.Advance();
          stages.Release();
        }
        const auto* const pairs =
            reinterpret_cast<const float2*>(staged + step % 2 * kTileCols + half * kFp8Block) + Lane() % 4;
#pragma unroll
        for (int run = 0; run < kEach / 4; ++run) {
          const float2 of_cols = kEachOfB ? pairs[4 * run] : float2{now_b[half], now_b[half]};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            float& sum = sums[half * kEach + 4 * run + i];
            sum = fmaf(product[4 * run + i], now_a[i / 2] * (i % 2 == 0 ? of_cols.x : of_cols.y), sum);
          }
        }
      }
    }
    __syncwarp();
  }

  ScaleTable a, b;
  int squares_each = 0;  // The blocks down one matrix of b.
};

}  // namespace mplan::gpu::sm90
