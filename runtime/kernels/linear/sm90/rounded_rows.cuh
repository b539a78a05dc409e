#pragma once

#include "runtime/kernels/linear/sm90/main_loop.cuh"

namespace mplan::gpu::sm90 {

// A warp's rounded rows of a tile, which it reads back in chunks. The upper eight wait in shared memory, and
// the lower eight in registers until those are done. A slice is two rows, and a thread has one chunk in
// each half of one of them.
template <typename T>
class RoundedRows {
 public:
  static constexpr int kSlices = kWarpRows / 2;
  static constexpr int kHalfCols = kTileCols / 2;

  __device__ explicit RoundedRows(std::byte* staging) : staging_(staging) {}

  __device__ void Take(const Sums& sums, const Tile& tile, int row) {
    Chunk<T> upper[kQuads];
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      Floats above, below;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        above[i] = sums[16 * quad + i / 2 * 4 + i % 2];
        below[i] = sums[16 * quad + i / 2 * 4 + i % 2 + 2];
      }
      upper[quad] = Pack<T>(above);
      lower_[quad] = Pack<T>(below);
    }
    Stage(upper);
    row_ = row + Lane() / kHalfChunks;
    row_end_ = tile.row_end;
    col_ = tile.col + Lane() % kHalfChunks * kChunk;
  }

  __device__ int row(int slice) const { return row_ + 2 * slice; }
  __device__ bool HasRow(int slice) const { return row(slice) < row_end_; }
  __device__ int col() const { return col_; }

  // Slices come in order.
  __device__ void Open(int slice) {
    if (slice == kSlices / 2) Stage(lower_);
  }

  __device__ Chunk<T> Read(int slice, int half) const {
    const int row = (2 * slice + Lane() / kHalfChunks) % kStagedRows;
    return *reinterpret_cast<const Chunk<T>*>(Address(row, half * kHalfChunks + Lane() % kHalfChunks));
  }

  __device__ void Drain() const { __syncwarp(); }

 private:
  static constexpr int kStagedRows = kWarpRows / 2;
  static constexpr int kHalfChunks = kHalfCols / kChunk;
  static constexpr int kQuads = 2 * kHalfChunks / 4;  // One instruction stores four chunks of each row.

  // Each row has its own order of chunks, which spreads a column over the banks.
  __device__ cute::uint128_t* Address(int row, int chunk) const {
    return reinterpret_cast<cute::uint128_t*>(staging_) + row * 2 * kHalfChunks + (chunk ^ row);
  }

  __device__ void Stage(const Chunk<T> (&quads)[kQuads]) {
    __syncwarp();
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const uint4& words = quads[quad].parts[0];
      cute::SM90_U32x4_STSM_N::copy(words.x, words.y, words.z, words.w,
                                    *Address(Lane() % kStagedRows, 4 * quad + Lane() / kStagedRows));
    }
    __syncwarp();
  }

  std::byte* staging_;
  Chunk<T> lower_[kQuads];
  int row_ = 0;
  int row_end_ = 0;
  int col_ = 0;
};

// out = the rounded sum of the product and its group's bias, plus the addend.
template <typename T>
struct PlainRows {
  class Finisher : public RoundedRows<T> {
   public:
    __device__ Finisher(const PlainRows& to, std::byte* staging) : RoundedRows<T>(staging), to_(to) {}

    __device__ void Take(Sums& sums, const Tile& tile, int row) {
      if (to_.bias) AddBias(sums, tile);
      RoundedRows<T>::Take(sums, tile, row);
    }

    __device__ void Finish(int slice) {
      this->Open(slice);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = this->row(slice), col = this->col() + half * RoundedRows<T>::kHalfCols;
        if (!this->HasRow(slice) || col >= to_.out.cols) continue;
        Chunk<T> chunk = this->Read(slice, half);
        if (to_.addend) chunk = Pack<T>(Unpack(chunk) + Unpack(Load<T, true>(to_.addend, row, col)));
        StoreChunk(to_.out.template At<T>(row, col), chunk);
      }
    }

   private:
    struct alignas(2 * sizeof(T)) Two {
      T x, y;
    };

    __device__ void AddBias(Sums& sums, const Tile& tile) const {
      const auto cols = static_cast<int>(to_.out.cols);
      const T* const bias = to_.bias.template At<T>(0, int64_t{tile.group} * cols);
#pragma unroll
      for (int run = 0; run < kTileCols / kChunk; ++run) {
        const Two two =
            *reinterpret_cast<const Two*>(bias + min(tile.col + run * kChunk + Lane() % 4 * 2, cols - 2));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * run + i] += static_cast<float>(i % 2 == 0 ? two.x : two.y);
      }
    }

    const PlainRows& to_;
  };

  Matrix out, bias, addend;
};

}  // namespace mplan::gpu::sm90
