// SwiGLU inside the GEMM before it, and its gradient inside that of the GEMM after it. Both work on
// its rounded result, as the activation's own kernels do.
#include "runtime/kernels/elementwise/nonlinearity.cuh"
#include "runtime/kernels/experts/kernels.h"
#include "runtime/kernels/linear/kernels.h"
#include "runtime/kernels/linear/sm90/products.cuh"
#include "runtime/kernels/linear/sm90/rounded_rows.cuh"

namespace mplan::gpu {
namespace sm90 {
namespace {

// A tile's first half are gates, and its second the values that they multiply.
template <typename T>
struct Forward {
  class Finisher : public RoundedRows<T> {
   public:
    __device__ Finisher(const Forward& to, std::byte* staging) : RoundedRows<T>(staging), to_(to) {}

    __device__ void Take(const Sums& sums, const Tile& tile, int row) {
      if (to_.row_weights != nullptr)
        weight_ = to_.row_weights[min(row + Lane() % kWarpRows, tile.row_end - 1)];
      RoundedRows<T>::Take(sums, tile, row);
    }

    __device__ void Finish(int slice) {
      this->Open(slice);
      const auto& [projected, out, row_weights] = to_;
      const float weight = FromLane(weight_, 2 * slice + Lane() / kWarpRows);
      const int row = this->row(slice), col = this->col();
      if (!this->HasRow(slice) || col >= out.cols) return;
      const Chunk<T> gate = this->Read(slice, 0), up = this->Read(slice, 1);
      StoreChunk(projected.template At<T>(row, col), gate);
      StoreChunk(projected.template At<T>(row, out.cols + col), up);
      Store<T, true>(out, row, col, Gated<Nonlinearity::kSwiglu>(Unpack(gate), Unpack(up)) * weight);
    }

   private:
    const Forward& to_;
    float weight_ = 1;  // Of the warp's row that has this lane's number.
  };

  Matrix projected, out;
  const float* row_weights;
};

template <typename T>
struct Backward {
  // A slice is one half of RoundedRows's, which is short enough to hide behind a step. Its inputs are loaded
  // two slices ahead.
  class Finisher {
   public:
    static constexpr int kSlices = 2 * RoundedRows<T>::kSlices;

    __device__ Finisher(const Backward& to, std::byte* staging) : to_(to), d_out_(staging) {}

    __device__ void Take(const Sums& sums, const Tile& tile, int row) {
      d_out_.Take(sums, tile, row);
      if (to_.row_weights != nullptr)
        weight_ = to_.row_weights[min(row + Lane() % kWarpRows, tile.row_end - 1)];
      LoadInputs<0>(0);
      LoadInputs<1>(0);
    }

    __device__ void Finish(int slice) {
      if (slice % 2 == 0) {
        d_out_.Open(slice / 2);
        d_weight_ = 0;
        return FinishHalf<0>(slice / 2);
      }
      FinishHalf<1>(slice / 2);
      if (to_.partials == nullptr) return;
#pragma unroll
      for (int lanes = kWarp / 4; lanes > 0; lanes /= 2) d_weight_ += Exchange(d_weight_, lanes);
      if (Lane() % (kWarp / 2) == 0 && d_out_.HasRow(slice / 2))
        to_.partials[int64_t{d_out_.col() / kTileCols} * to_.rows + d_out_.row(slice / 2)] = d_weight_;
    }

    __device__ void Drain() const {}

   private:
    // Calls body(the gate's offset), if this thread has a chunk there.
    template <int kHalf>
    __device__ void WithChunk(int rows, const auto& body) const {
      const int col = d_out_.col() + kHalf * RoundedRows<T>::kHalfCols;
      if (d_out_.HasRow(rows) && col < to_.cols) body(int64_t{d_out_.row(rows)} * 2 * to_.cols + col);
    }

    template <int kHalf>
    __device__ void LoadInputs(int rows) {
      WithChunk<kHalf>(rows, [&](int64_t gate) {
        gates_[kHalf] = Load<true>(to_.projected + gate, kChunk);
        ups_[kHalf] = Load<true>(to_.projected + gate + to_.cols, kChunk);
      });
    }

    template <int kHalf>
    __device__ void FinishHalf(int rows) {
      const float weight = FromLane(weight_, 2 * rows + Lane() / kWarpRows);
      WithChunk<kHalf>(rows, [&](int64_t offset) {
        const Floats gate = Unpack(gates_[kHalf]), up = Unpack(ups_[kHalf]);
        const Floats d_out = Unpack(d_out_.Read(rows, kHalf));
        const Floats active = Gated<Nonlinearity::kSwiglu>(gate, up);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) d_weight_ = fmaf(active[i], d_out[i], d_weight_);
        Floats d_gate, d_up;
        GatedBackward<Nonlinearity::kSwiglu>(gate, up, d_out * weight, d_gate, d_up);
        Store<true>(to_.d_projected + offset, kChunk, d_gate);
        Store<true>(to_.d_projected + offset + to_.cols, kChunk, d_up);
      });
      if (rows + 1 < RoundedRows<T>::kSlices) LoadInputs<kHalf>(rows + 1);
    }

    const Backward& to_;
    RoundedRows<T> d_out_;
    Chunk<T> gates_[2], ups_[2];
    float weight_ = 1;
    float d_weight_ = 0;
  };

  const T* projected;
  T* d_projected;
  const float* row_weights;
  float* partials;
  int rows, cols;
};

}  // namespace
}  // namespace sm90

double BusyShare(int64_t rows, int64_t cols) {
  const int64_t tiles = CeilDiv(rows, sm90::kClusterRows) * CeilDiv(cols, sm90::kTileCols);
  return static_cast<double>(tiles) / static_cast<double>(RoundUp(tiles, sm90::Clusters()));
}

void Launch(const SwigluGemmArgs& args, cudaStream_t stream) {
  using namespace sm90;
  const Matrix& x = args.x;
  WithElement(x.type, [&]<typename T>() {
    RunGemm({x.data, 2 * x.cols, x.rows}, args.groups.tokens,
            {args.matrix.data, 2 * x.cols, args.projected.cols, args.groups.count},
            RowWalk<Major::K, true>(args.groups, args.out.rows, args.out.cols, 2 * x.cols),
            HalfSums<T, Major::K, Major::K>(), Forward<T>{args.projected, args.out, args.row_weights},
            stream);
  });
}

void Launch(const SwigluGemmBackwardArgs& args, cudaStream_t stream) {
  using namespace sm90;
  const Matrix& d_y = args.d_y;
  const RowWalk<Major::MN> walk(args.groups, args.projected.rows, args.matrix.cols, 2 * d_y.cols);
  const bool is_weighted = args.row_weights != nullptr;
  WithElement(d_y.type, [&]<typename T>() {
    RunGemm({d_y.data, 2 * d_y.cols, d_y.rows}, args.groups.tokens,
            {args.matrix.data, 2 * args.matrix.cols, d_y.cols, args.groups.count}, walk,
            HalfSums<T, Major::K, Major::MN>(),
            Backward<T>{args.projected.At<T>(0, 0), args.d_projected.At<T>(0, 0), args.row_weights,
                        is_weighted ? args.workspace : nullptr, walk.rows, walk.cols},
            stream);
  });
  if (is_weighted)
    Launch(AddRowPartsArgs{args.workspace, walk.across, walk.rows, args.groups, args.d_row_weights}, stream);
}

}  // namespace mplan::gpu
