// A thread casts a patch of eight rows by eight columns, and transposes it in its registers. A warp
// is four patches high and eight wide, so that it fills whole 32-byte sectors in both layouts.
#pragma once

#include <cuda_fp8.h>

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/warp.cuh"
#include "runtime/kernels/fp8/kernels.h"

namespace mplan::gpu {

using Bf16 = __nv_bfloat16;

// Each row's eight bytes.
struct Patch {
  uint2 rows[kChunk];
};

// A block's patches.
template <int kRows, int kCols>
struct Tile {
  static constexpr unsigned kDown = kRows / kChunk;
  static constexpr int kThreads = kDown * kCols / kChunk;

  static Grid GridOver(int64_t rows, int64_t cols) {
    return {dim3(CeilDiv(rows, kRows) * CeilDiv(cols, kCols)), dim3(kThreads)};
  }

  // The corner of this thread's patch, which may lie outside the matrix.
  __device__ static Place Corner(int64_t cols) {
    constexpr unsigned kAcrossWarp = 8;
    const auto tiles_across = static_cast<unsigned>((cols + kCols - 1) / kCols);
    const unsigned strip_row = threadIdx.x / kAcrossWarp;
    const unsigned across = threadIdx.x % kAcrossWarp + strip_row / kDown * kAcrossWarp;
    return {int64_t{blockIdx.x / tiles_across} * kRows + strip_row % kDown * kChunk,
            int64_t{blockIdx.x % tiles_across} * kCols + across * kChunk};
  }
};

using CastingTile = Tile<64, 64>;
inline constexpr int kTileThreads = CastingTile::kThreads;
// On one multiprocessor. It leaves a thread the registers for all its loads at once.
inline constexpr int kResidentTiles = 512 / kTileThreads;

// Exact for a power of two. A division has a branch, behind which the kernel's loads would wait for the
// scale.
__device__ inline float ReciprocalOfScale(float scale) {
  return __int_as_float(2 * __float_as_int(1.0F) - __float_as_int(scale));
}

template <bool kE5m2>
__device__ uint2 Narrow(const Floats& values) {
  uint32_t pairs[kChunk / 2];
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    pairs[i / 2] =
        __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, kE5m2 ? __NV_E5M2 : __NV_E4M3);
  }
  return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

template <bool kE5m2>
__device__ Floats Widen(uint2 bytes) {
  Floats values;
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    const auto pair = static_cast<__nv_fp8x2_storage_t>((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8);
    const float2 wide = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, kE5m2 ? __NV_E5M2 : __NV_E4M3));
    values[i] = wide.x, values[i + 1] = wide.y;
  }
  return values;
}

// The largest of the block's magnitudes.
__device__ inline float BlockAmax(float own) {
  return BlockReduce(own, 0.0F, [](float a, float b) { return fmaxf(a, b); });
}

// Casts chunks, and keeps the largest magnitude among them.
template <bool kE5m2>
class Caster {
 public:
  __device__ explicit Caster(const Fp8Output& result)
      : inverse_scale_(__float2bfloat162_rn(ReciprocalOfScale(*result.scale))),
        known_(result.amax != nullptr ? __ldcg(result.amax) : INFINITY) {}

  // Through bf16, so that fusing a cast into its producer changes no bit.
  __device__ uint2 operator()(const Floats& exact) { return (*this)(Pack<Bf16>(exact)); }

  __device__ uint2 operator()(Chunk<Bf16> chunk) {
    __nv_bfloat162 values[kChunk / 2];
    memcpy(values, &chunk, sizeof chunk);
#pragma unroll
    for (__nv_bfloat162& pair : values) {
      largest_ = __hmax2(largest_, __habs2(pair));
      pair = __hmul2(pair, inverse_scale_);
    }
    memcpy(&chunk, values, sizeof chunk);
    return Narrow<kE5m2>(Unpack(chunk));
  }

  // Every thread of the block must call it. Atomics on one address queue up, so only a block that raises
  // the amax makes one.
  __device__ void Report(float* amax) const {
    if (__syncthreads_or(Largest() > known_) == 0) return;
    const float largest = BlockAmax(Largest());
    if (threadIdx.x == 0) Raise(amax, largest);
  }

  // The same for one warp.
  __device__ void ReportWarp(float* amax) const {
    const float largest = WarpMax(Largest());
    if (Lane() == 0 && largest > known_) Raise(amax, largest);
  }

 private:
  __device__ float Largest() const { return fmaxf(__low2float(largest_), __high2float(largest_)); }

  // Floats without a sign order as their bits do.
  __device__ static void Raise(float* amax, float value) {
    atomicMax(reinterpret_cast<int*>(amax), __float_as_int(value));
  }

  __nv_bfloat162 inverse_scale_;  // A power of two, so its products are exact.
  float known_;                   // The amax when this thread began.
  __nv_bfloat162 largest_ = __float2bfloat162_rn(0);
};

// Word i of the result holds byte i of each argument.
__device__ inline uint4 TransposeBytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

__device__ inline Patch Transposed(const Patch& patch) {
  const auto& r = patch.rows;
  const uint4 top_left = TransposeBytes(r[0].x, r[1].x, r[2].x, r[3].x);
  const uint4 top_right = TransposeBytes(r[0].y, r[1].y, r[2].y, r[3].y);
  const uint4 low_left = TransposeBytes(r[4].x, r[5].x, r[6].x, r[7].x);
  const uint4 low_right = TransposeBytes(r[4].y, r[5].y, r[6].y, r[7].y);
  return {{{top_left.x, low_left.x},
           {top_left.y, low_left.y},
           {top_left.z, low_left.z},
           {top_left.w, low_left.w},
           {top_right.x, low_right.x},
           {top_right.y, low_right.y},
           {top_right.z, low_right.z},
           {top_right.w, low_right.w}}};
}

__device__ inline void StoreBytes(uint8_t* to, uint2 bytes) { __stwb(reinterpret_cast<uint2*>(to), bytes); }

__device__ inline void StorePatch(const Fp8Output& result, int64_t row, int64_t col, const Patch& patch) {
  if (result.out != nullptr) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (row + i < result.rows) StoreBytes(result.out + (row + i) * result.cols + col, patch.rows[i]);
    }
  }
  if (result.transposed == nullptr) return;
  const Patch turned = Transposed(patch);
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    StoreBytes(result.transposed + (col + i) * result.rows + row, turned.rows[i]);
}

// Casts the patch at `corner`, and those `pitch` columns apart after it. make(row, col, chunks) gives the
// chunk of each.
template <int kParts, bool kE5m2>
__device__ void CastPatches(Caster<kE5m2>& cast, const Fp8Output& result, Place corner, unsigned pitch,
                            const auto& make) {
  Patch patches[kParts];
  // Past the end the last row is repeated: without a branch, all loads can start together.
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    Floats chunks[kParts];
    make(min(corner.row + i, result.rows - 1), corner.col, chunks);
#pragma unroll
    for (int part = 0; part < kParts; ++part) patches[part].rows[i] = cast(chunks[part]);
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    StorePatch(result, corner.row, corner.col + part * pitch, patches[part]);
}

// For a result of `kParts` parts side by side. The kernel runs on CastingTile's grid over one of them.
template <bool kE5m2, int kParts>
__device__ void CastTile(const Fp8Output& result, const auto& make) {
  const int64_t cols = result.cols / kParts;
  const Place corner = CastingTile::Corner(cols);
  Caster<kE5m2> cast(result);
  if (corner.row < result.rows && corner.col < cols) CastPatches<kParts>(cast, result, corner, cols, make);
  cast.Report(result.amax);
}

__device__ inline Floats LoadBf16(const Matrix& matrix, int64_t row, int64_t col) {
  return Unpack(Load<true>(matrix.At<Bf16>(row, col), kChunk));
}

}  // namespace mplan::gpu
