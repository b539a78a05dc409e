// A weight's gradient. The cache adds each tile to the total, so the multiprocessor never reads that.
#include "runtime/kernels/cuda/dense.h"
#include "runtime/kernels/cuda/hopper/dense.cuh"

namespace mplan::gpu {
namespace dense {
namespace {

template <typename T>
struct Gradient {
  using Element = T;
  static constexpr Major kMajorA = Major::MN, kMajorB = Major::MN;
  static constexpr int kTileCols = kBoxesOfB * kBox;

  __device__ int ColumnOfBox(int col, int box) const { return col + box * kBox; }

  // A warp's rows leave in four quarters. The registers have room for only two beside the next tile's sums.
  class Finisher {
   public:
    static constexpr int kSlices = 2;

    __device__ Finisher(const Gradient& product, std::byte* staging) : product_(product), staging_(staging) {}

    __device__ void Take(const Sums& sums, int row, int col) {
      row_ = row;
      col_ = col;
      Send(sums, 0);
#pragma unroll
      for (int i = 0; i < kSlices * kQuarter; ++i) held_[i] = sums[2 * kQuarter + i];
      Send(sums + kQuarter, 1);
    }

    __device__ void Finish(int slice) {
      if (slice == 0) Send(held_, 2);
      if (slice == 1) Send(held_ + kQuarter, 3);
    }

    __device__ void Drain() { cute::tma_store_wait<0>(); }

   private:
    static constexpr int kQuarter = std::extent_v<Sums> / 4;
    static constexpr int kBoxCols = 32;
    static constexpr int kRowBytes = kBoxCols * sizeof(float);

    __device__ void Send(const float* values, int quarter) {
      Drain();
      __syncwarp();
      const int row = Lane() / 4;
#pragma unroll
      for (int i = 0; i < kQuarter; i += 2) {
        const int byte = (i / 4 % 4 * kChunk + Lane() % 4 * 2) * sizeof(float);
        const int staged_row = i / 16 * kWarpRows + i / 2 % 2 * 8 + row;
        *reinterpret_cast<float2*>(staging_ + staged_row * kRowBytes + (byte ^ row * 16)) = {values[i],
                                                                                             values[i + 1]};
      }
      cute::tma_store_fence();
      __syncwarp();
      if (Lane() != 0) return;
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const std::byte* from = staging_ + box * kWarpRows * kRowBytes;
        const int col = col_ + (2 * quarter + box) * kBoxCols;
        if (product_.accumulate) {
          cute::SM90_TMA_REDUCE_ADD_2D::copy(&product_.total, from, col, row_);
        } else {
          cute::SM90_TMA_STORE_2D::copy(&product_.total, from, col, row_);
        }
      }
      cute::tma_store_arrive();
    }

    const Gradient& product_;
    std::byte* staging_;
    float held_[kSlices * kQuarter];
    int row_ = 0;
    int col_ = 0;
  };

  CUtensorMap total;
  bool accumulate;
};

}  // namespace
}  // namespace dense

double BusyShare(int64_t rows, int64_t cols) {
  const int64_t tiles = CeilDiv(rows, dense::kClusterRows) * CeilDiv(cols, dense::kBoxesOfB * dense::kBox);
  return static_cast<double>(tiles) / static_cast<double>(RoundUp(tiles, dense::Clusters()));
}

void Launch(const WeightGradientArgs& args, cudaStream_t stream) {
  dense::WithElement(args.x.type, [&]<typename T>() {
    dense::RunProduct(dense::Gradient<T>{dense::MapOf(args.d_matrix, dense::kWarpRows), args.accumulate},
                      args.d_out, args.x, args.x.cols, stream);
  });
}

}  // namespace mplan::gpu
