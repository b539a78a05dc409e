// SwiGLU inside the GEMM before it, and its gradient inside that of the GEMM after it. Both work on
// its rounded result, as the activation's own kernels do.
#include "runtime/kernels/elementwise/nonlinearity.cuh"
#include "runtime/kernels/linear/kernels.h"
#include "runtime/kernels/linear/sm90/rounded_rows.cuh"

namespace mplan::gpu {
namespace dense {
namespace {

// A tile's first half are gates, and its second the values that they multiply.
template <typename T>
struct Forward {
  using Element = T;
  static constexpr Major kMajorB = Major::K;
  static constexpr int kTileCols = RoundedRows<T>::kHalfCols;

  __device__ int ColumnOfBox(int col, int box) const {
    return col + box % 2 * kBox + box / 2 * static_cast<int>(out.cols);
  }

  class Finisher : public RoundedRows<T> {
   public:
    __device__ Finisher(const Forward& gemm, std::byte* staging) : RoundedRows<T>(staging), gemm_(gemm) {}

    __device__ void Finish(int slice) {
      this->Open(slice);
      const auto& [projected, out] = gemm_;
      const int row = this->row(slice), col = this->col();
      if (row >= out.rows || col >= out.cols) return;
      const Chunk<T> gate = this->Read(slice, 0), up = this->Read(slice, 1);
      StoreChunk(projected.template At<T>(row, col), gate);
      StoreChunk(projected.template At<T>(row, out.cols + col), up);
      Store<T, true>(out, row, col, Gated<Nonlinearity::kSwiglu>(Unpack(gate), Unpack(up)));
    }

   private:
    const Forward& gemm_;
  };

  Matrix projected, out;
};

template <typename T>
struct Backward {
  using Element = T;
  static constexpr Major kMajorB = Major::MN;
  static constexpr int kTileCols = kBoxesOfB * kBox;

  __device__ int ColumnOfBox(int col, int box) const { return col + box * kBox; }

  // It loads each slice's inputs one slice ahead.
  class Finisher {
   public:
    static constexpr int kSlices = RoundedRows<T>::kSlices;

    __device__ Finisher(const Backward& gemm, std::byte* staging) : gemm_(gemm), d_out_(staging) {}

    __device__ void Take(const Sums& sums, int row, int col) {
      d_out_.Take(sums, row, col);
      LoadInputs(0);
    }

    __device__ void Finish(int slice) {
      d_out_.Open(slice);
      ForEachChunk(slice, [&](int half, int64_t gate, int64_t up) {
        Floats d_gate, d_up;
        GatedBackward<Nonlinearity::kSwiglu>(Unpack(gates_[half]), Unpack(ups_[half]),
                                             Unpack(d_out_.Read(slice, half)), d_gate, d_up);
        Store<true>(gemm_.d_projected + gate, kChunk, d_gate);
        Store<true>(gemm_.d_projected + up, kChunk, d_up);
      });
      if (slice + 1 < kSlices) LoadInputs(slice + 1);
    }

   private:
    // Calls body(half, the gate's offset, the value's offset).
    __device__ void ForEachChunk(int slice, const auto& body) const {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = d_out_.row(slice), col = d_out_.col() + half * RoundedRows<T>::kHalfCols;
        const int64_t gate = int64_t{row} * 2 * gemm_.cols + col;
        if (row < gemm_.rows && col < gemm_.cols) body(half, gate, gate + gemm_.cols);
      }
    }

    __device__ void LoadInputs(int slice) {
      ForEachChunk(slice, [&](int half, int64_t gate, int64_t up) {
        gates_[half] = Load<true>(gemm_.projected + gate, kChunk);
        ups_[half] = Load<true>(gemm_.projected + up, kChunk);
      });
    }

    const Backward& gemm_;
    RoundedRows<T> d_out_;
    Chunk<T> gates_[2], ups_[2];
  };

  const T* projected;
  T* d_projected;
  int rows, cols;
};

}  // namespace
}  // namespace dense

double BusyShare(int64_t rows, int64_t cols) {
  const int64_t tiles = CeilDiv(rows, dense::kClusterRows) * CeilDiv(cols, dense::kBoxesOfB * dense::kBox);
  return static_cast<double>(tiles) / static_cast<double>(RoundUp(tiles, dense::Clusters()));
}

void Launch(const SwigluGemmArgs& args, cudaStream_t stream) {
  dense::WithElement(args.x.type, [&]<typename T>() {
    dense::RunGemm(dense::Forward<T>{args.projected, args.out}, args.x, args.matrix, args.out.cols, stream);
  });
}

void Launch(const SwigluGemmBackwardArgs& args, cudaStream_t stream) {
  dense::WithElement(args.d_y.type, [&]<typename T>() {
    const dense::Backward<T> gemm{args.projected.At<T>(0, 0), args.d_projected.At<T>(0, 0),
                                  static_cast<int>(args.d_y.rows), static_cast<int>(args.matrix.cols)};
    dense::RunGemm(gemm, args.d_y, args.matrix, args.matrix.cols, stream);
  });
}

}  // namespace mplan::gpu
