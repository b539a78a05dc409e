// A linear layer, and its input's gradient.
#include "runtime/kernels/cuda/dense.h"
#include "runtime/kernels/cuda/hopper/rounded_rows.cuh"

namespace mplan::gpu {
namespace dense {
namespace {

template <typename T, Major kMajor>
struct Linear {
  using Element = T;
  static constexpr Major kMajorA = Major::K, kMajorB = kMajor;
  static constexpr int kTileCols = kBoxesOfB * kBox;

  __device__ int ColumnOfBox(int col, int box) const { return col + box * kBox; }

  class Finisher : public RoundedRows<T> {
   public:
    __device__ Finisher(const Linear& product, std::byte* staging)
        : RoundedRows<T>(staging), out_(product.out) {}

    __device__ void Finish(int slice) {
      this->Open(slice);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = this->row(slice), col = this->col() + half * RoundedRows<T>::kHalfCols;
        if (row < out_.rows && col < out_.cols) StoreChunk(out_.At<T>(row, col), this->Read(slice, half));
      }
    }
    __device__ void Drain() {}

   private:
    const Matrix& out_;
  };

  Matrix out;
};

}  // namespace
}  // namespace dense

void Launch(const LinearArgs& args, cudaStream_t stream) {
  using dense::Major;
  dense::WithElement(args.x.type, [&]<typename T>() {
    const auto run = [&](const auto& product) {
      dense::RunProduct(product, args.x, args.matrix, args.out.cols, stream);
    };
    args.transposed ? run(dense::Linear<T, Major::K>{args.out}) : run(dense::Linear<T, Major::MN>{args.out});
  });
}

}  // namespace mplan::gpu
