// A thread casts a patch of eight rows by eight columns, and transposes it in its registers. A warp
// is four patches high and eight wide, so that it fills whole 32-byte sectors in both layouts.
#pragma once

#include <cuda_fp8.h>

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/fp8.h"

namespace mplan::gpu {

using Bf16 = __nv_bfloat16;

// Each row's eight bytes.
struct Patch {
  uint2 rows[kChunk];
};

// A block's square of patches.
template <int kSide>
struct Tile {
  static constexpr unsigned kPatches = kSide / kChunk;
  static constexpr int kThreads = kPatches * kPatches;

  static Grid GridOver(int64_t rows, int64_t cols) {
    return {dim3(CeilDiv(rows, kSide) * CeilDiv(cols, kSide)), dim3(kThreads)};
  }

  // The corner of this thread's patch, which may lie outside the matrix.
  __device__ static Place Corner(int64_t cols) {
    constexpr unsigned kAcrossWarp = 8;
    const auto tiles_across = static_cast<unsigned>((cols + kSide - 1) / kSide);
    const unsigned strip_row = threadIdx.x / kAcrossWarp;
    const unsigned across = threadIdx.x % kAcrossWarp + strip_row / kPatches * kAcrossWarp;
    return {int64_t{blockIdx.x / tiles_across} * kSide + strip_row % kPatches * kChunk,
            int64_t{blockIdx.x % tiles_across} * kSide + across * kChunk};
  }
};

using CastingTile = Tile<64>;
inline constexpr int kTileThreads = CastingTile::kThreads;
// On one multiprocessor. It leaves a thread the registers for all its loads at once.
inline constexpr int kResidentTiles = 512 / kTileThreads;

// Exact for a power of two. A division has a branch, behind which the kernel's loads would wait for the unit.
__device__ inline float ReciprocalOfUnit(float unit) {
  return __int_as_float(2 * __float_as_int(1.0F) - __float_as_int(unit));
}

// Casts chunks, and keeps the largest magnitude among them.
template <bool kE5m2>
class Caster {
 public:
  __device__ explicit Caster(const Fp8Output& result)
      : scale_(ReciprocalOfUnit(*result.unit)),
        known_(result.maximum != nullptr ? __ldcg(result.maximum) : INFINITY) {}

  // Through bf16, so that fusing a cast into its producer changes no bit.
  __device__ uint2 operator()(const Floats& exact) {
    const Floats values = Unpack(Pack<Bf16>(exact));
    uint32_t pairs[kChunk / 2];
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      largest_ = fmaxf(largest_, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
      pairs[i / 2] = __nv_cvt_float2_to_fp8x2({values[i] * scale_, values[i + 1] * scale_}, __NV_SATFINITE,
                                              kE5m2 ? __NV_E5M2 : __NV_E4M3);
    }
    return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }

  // Every thread of the block must call it. Atomics on one address queue up, so only a block that raises
  // the maximum makes one. Floats without a sign order as their bits do.
  __device__ void Report(float* maximum) const {
    if (__syncthreads_or(largest_ > known_) == 0) return;
    const float largest = BlockReduce(largest_, 0.0F, [](float a, float b) { return fmaxf(a, b); });
    if (threadIdx.x == 0) atomicMax(reinterpret_cast<int*>(maximum), __float_as_int(largest));
  }

 private:
  float scale_;
  float known_;  // The maximum when this thread began.
  float largest_ = 0;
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

// Each row of the result is cut into runs of `run` columns, which belong to `kParts` parts in turn.
// make(row, col, chunks) gives the chunk at `col` of the first part, and its like in the others. The
// kernel runs on CastingTile's grid over one part.
template <bool kE5m2, int kParts>
__device__ void CastTile(const Fp8Output& result, unsigned run, const auto& make) {
  const int64_t cols = result.cols / kParts;
  const Place place = CastingTile::Corner(cols);
  Caster<kE5m2> cast(result);
  if (place.row < result.rows && place.col < cols) {
    const int64_t col = place.col + static_cast<unsigned>(place.col) / run * run * (kParts - 1);
    Patch patches[kParts];
    // Past the end the last row is repeated: without a branch, all loads can start together.
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      Floats chunks[kParts];
      make(min(place.row + i, result.rows - 1), col, chunks);
#pragma unroll
      for (int part = 0; part < kParts; ++part) patches[part].rows[i] = cast(chunks[part]);
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) StorePatch(result, place.row, col + part * run, patches[part]);
  }
  cast.Report(result.maximum);
}

// With the parts side by side.
template <bool kE5m2, int kParts>
__device__ void CastTile(const Fp8Output& result, const auto& make) {
  CastTile<kE5m2, kParts>(result, result.cols / kParts, make);
}

__device__ inline Floats LoadBf16(const Matrix& matrix, int64_t row, int64_t col) {
  return Unpack(Load<true>(matrix.At<Bf16>(row, col), kChunk));
}

}  // namespace mplan::gpu
