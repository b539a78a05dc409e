// SwiGLU and its cast to FP8, inside the FP8 GEMM before it.
#include "runtime/kernels/elementwise/nonlinearity.cuh"
#include "runtime/kernels/fp8/cast.cuh"
#include "runtime/kernels/linear/kernels.h"
#include "runtime/kernels/linear/sm90/products.cuh"
#include "runtime/kernels/linear/sm90/rounded_rows.cuh"

namespace mplan::gpu {
namespace sm90 {
namespace {

// A tile's first half are gates, and its second the values that they multiply.
struct SwigluCast {
  class Finisher : public RoundedRows<Bf16> {
   public:
    __device__ Finisher(const SwigluCast& to, std::byte* staging)
        : RoundedRows(staging), to_(to), cast_(to.result) {}

    __device__ void Finish(int slice) {
      Open(slice);
      const auto& [projected, result] = to_;
      const bool exists = HasRow(slice) && col() < result.cols;
      // Registers cannot be indexed by the slice, so the rows move up.
#pragma unroll
      for (int i = 1; i < kChunk; ++i) patch_.rows[i - 1] = patch_.rows[i];
      if (exists) {
        const Chunk<Bf16> gate = Read(slice, 0), up = Read(slice, 1);
        StoreChunk(projected.At<Bf16>(row(slice), col()), gate);
        StoreChunk(projected.At<Bf16>(row(slice), result.cols + col()), up);
        const uint2 bytes = cast_(Gated<Nonlinearity::kSwiglu>(Unpack(gate), Unpack(up)));
        if (result.out != nullptr) StoreBytes(result.out + row(slice) * result.cols + col(), bytes);
        patch_.rows[kChunk - 1] = bytes;
      }
      if (slice + 1 == kSlices && result.transposed != nullptr) StoreTransposed(exists);
    }

    __device__ void Drain() const { cast_.ReportWarp(to_.result.amax); }

   private:
    // One half of the warp has the even rows, and the other the odd ones. They trade, so that a thread has
    // all 16 rows of four columns.
    __device__ void StoreTransposed(bool exists) const {
      constexpr int kOwnCols = kChunk / 2;
      const Fp8Output& result = to_.result;
      const int parity = Lane() / (kWarp / 2);
      const Patch turned = Transposed(patch_);
#pragma unroll
      for (int i = 0; i < kOwnCols; ++i) {
        const uint2 left = turned.rows[i], right = turned.rows[kOwnCols + i];
        const uint2 given = parity == 0 ? right : left;
        const uint2 taken = {Exchange(given.x, kWarp / 2), Exchange(given.y, kWarp / 2)};
        const uint2 even = parity == 0 ? left : taken, odd = parity == 0 ? taken : right;
        if (!exists) continue;
        uint8_t* const to =
            result.transposed + (col() + parity * kOwnCols + i) * result.rows + row(0) - parity;
        __stwb(reinterpret_cast<uint4*>(to),
               {__byte_perm(even.x, odd.x, 0x5140), __byte_perm(even.x, odd.x, 0x7362),
                __byte_perm(even.y, odd.y, 0x5140), __byte_perm(even.y, odd.y, 0x7362)});
      }
    }

    const SwigluCast& to_;
    Caster<false> cast_;
    Patch patch_ = {};
  };

  Matrix projected;
  Fp8Output result;
};

}  // namespace
}  // namespace sm90

void Launch(const SwigluCastGemmArgs& args, cudaStream_t stream) {
  using namespace sm90;
  const auto& [x, matrix, projected, result] = args;
  RunGemm({x.data, x.cols, x.rows}, nullptr, {matrix.data, matrix.cols, matrix.rows},
          RowWalk<Major::K, true>({}, result.rows, result.cols, x.cols),
          FastFp8Sums{{}, x.scales, matrix.scales}, SwigluCast{projected, result}, stream);
}

}  // namespace mplan::gpu
