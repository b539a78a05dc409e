// Casts that no producer took over, and the scales.
#include "runtime/kernels/cuda/fp8.cuh"
#include "runtime/kernels/random.h"

namespace mplan::gpu {
namespace {

template <bool kE5m2>
__global__ void __launch_bounds__(kTileThreads) QuantizeKernel(QuantizeArgs args) {
  AwaitEarlierKernels();
  CastTile<kE5m2, 1>(args.result,
                     [&](int64_t row, int64_t col, Floats* out) { out[0] = LoadBf16(args.x, row, col); });
}

// Its input has one byte an element, so it needs twice the columns to read whole cache lines.
using TransposingTile = Tile<128>;

__global__ void __launch_bounds__(TransposingTile::kThreads) TransposeKernel(TransposeArgs args) {
  AwaitEarlierKernels();
  const Fp8Output& result = args.result;
  const Place place = TransposingTile::Corner(result.cols);
  if (place.row >= result.rows || place.col >= result.cols) return;
  Patch patch;
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    patch.rows[i] = *reinterpret_cast<const uint2*>(args.x + (place.row + i) * result.cols + place.col);
  StorePatch(result, place.row, place.col, patch);
}

__global__ void UpdateScalesKernel(UpdateScalesArgs args) {
  AwaitEarlierKernels();
  if (FlatIndex() < args.count) UpdateScale(args.scales[FlatIndex()]);
}

__global__ void FillKernel(FillArgs args) {
  AwaitEarlierKernels();
  if (FlatIndex() < args.count) args.out[FlatIndex()] = args.values[FlatIndex() % args.period];
}

// Without its top bit, no exponent is the one that means NaN or infinity.
__global__ void Fp8NoiseKernel(Fp8NoiseArgs args) {
  AwaitEarlierKernels();
  if (FlatIndex() < args.count)
    args.out[FlatIndex()] = static_cast<std::byte>(Philox(args.key, FlatIndex(), 0).low & 0xBF);
}

}  // namespace

void Launch(const QuantizeArgs& args, cudaStream_t stream) {
  Run(args.result.is_e5m2 ? QuantizeKernel<true> : QuantizeKernel<false>,
      CastingTile::GridOver(args.x.rows, args.x.cols), stream, args);
}

void Launch(const TransposeArgs& args, cudaStream_t stream) {
  Run(TransposeKernel, TransposingTile::GridOver(args.result.rows, args.result.cols), stream, args);
}

void Launch(const UpdateScalesArgs& args, cudaStream_t stream) {
  Run(UpdateScalesKernel, FlatGrid(args.count), stream, args);
}

void Launch(const FillArgs& args, cudaStream_t stream) {
  Run(FillKernel, FlatGrid(args.count), stream, args);
}

void Launch(const Fp8NoiseArgs& args, cudaStream_t stream) {
  Run(Fp8NoiseKernel, FlatGrid(args.count), stream, args);
}

}  // namespace mplan::gpu
