// Stores a tile of fp32 sums, or has the cache add it to what is there. Each element gets one addition.
#pragma once

#include "runtime/kernels/linear/sm90/main_loop.cuh"

namespace mplan::gpu::sm90 {

// A warp sends its rows in eight pieces through two buffers. A piece waits until the one before last has
// left, so the last `kHeld` wait in registers while the next tile is multiplied. With `kTransposed`, the
// tile's columns are the rows of the total.
template <bool kTransposed, int kHeld>
struct Totals {
  static constexpr int kPieces = 8;
  static constexpr int kPieceCols = kTileCols / kPieces;
  static constexpr int kEach = std::extent_v<Sums> / kPieces;
  static constexpr int kPitch = (kTransposed ? kWarpRows : kPieceCols) * sizeof(float);

  // `total` stacks the groups' matrices.
  Totals(const Matrix& total, int groups, bool adds)
      : map(MapOf({total.data, 4 * total.cols, total.rows / groups, groups}, sizeof(float), kPitch,
                  kTransposed ? kPieceCols : kWarpRows)),
        accumulate(adds) {}

  class Finisher {
   public:
    static constexpr int kSlices = kHeld;

    __device__ Finisher(const Totals& to, std::byte* staging) : to_(to), staging_(staging) {}

    __device__ void Take(const Sums& sums, const Tile& tile, int row) {
      group_ = tile.group, row_ = row, col_ = tile.col;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (piece < kPieces - kHeld) {
          Send(piece, sums + piece * kEach);
          continue;
        }
#pragma unroll
        for (int i = 0; i < kEach; ++i)
          held_[(piece - kPieces + kHeld) * kEach + i] = sums[piece * kEach + i];
      }
    }

    __device__ void Finish(int slice) {
#pragma unroll
      for (int held = 0; held < kHeld; ++held) {
        if (held == slice) Send(kPieces - kHeld + held, held_ + held * kEach);
      }
    }

    __device__ void Drain() const {
      if (Lane() == 0) cute::tma_store_wait<0>();
      __syncwarp();
    }

   private:
    __device__ void Send(int piece, const float* values) const {
      std::byte* const buffer = staging_ + piece % 2 * (kStagingBytes / 2);
      if (Lane() == 0) cute::tma_store_wait<1>();
      __syncwarp();
      kTransposed ? StageColumns(values, buffer) : StageRows(values, buffer);
      cute::tma_store_fence();
      __syncwarp();
      if (Lane() != 0) return;
      const int col = col_ + piece * kPieceCols;
      const int inner = kTransposed ? row_ : col, outer = kTransposed ? col : row_;
      if (to_.accumulate) {
        cute::SM90_TMA_REDUCE_ADD_3D::copy(&to_.map, buffer, inner, outer, group_);
      } else {
        cute::SM90_TMA_STORE_3D::copy(&to_.map, buffer, inner, outer, group_);
      }
      cute::tma_store_arrive();
    }

    // Both follow the map's swizzle. Half the lanes store their values in another order, which spreads each
    // store over all banks.
    __device__ static void StageRows(const float* values, std::byte* buffer) {
      const int row = Lane() / 4;
      const bool swaps = row % 2 != 0;
#pragma unroll
      for (int i = 0; i < kEach; i += 2) {
        const int chunk = 2 * (i / 4 ^ (swaps ? 2 : 0)) + Lane() % 4 / 2;
        *reinterpret_cast<float2*>(buffer + (row + i / 2 % 2 * 8) * kPitch + (chunk ^ row) * 16 +
                                   Lane() % 2 * 8) =
            swaps ? float2{values[i ^ 8], values[(i ^ 8) + 1]} : float2{values[i], values[i + 1]};
      }
    }

    __device__ static void StageColumns(const float* values, std::byte* buffer) {
      const int pair = Lane() % 4;
      const int swaps = pair % 2;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int row = Lane() / 4 + i / 2 % 2 * 8;
        const int col = i / 4 * 8 + 2 * pair + (i % 2 ^ swaps);
        *reinterpret_cast<float*>(buffer + col * kPitch + (row / 4 ^ pair) * 16 + row % 4 * 4) =
            swaps != 0 ? values[i ^ 1] : values[i];
      }
    }

    const Totals& to_;
    std::byte* staging_;
    float held_[kHeld * kEach + 1];
    int group_ = 0, row_ = 0, col_ = 0;
  };

  CUtensorMap map;
  bool accumulate;
};

}  // namespace mplan::gpu::sm90
