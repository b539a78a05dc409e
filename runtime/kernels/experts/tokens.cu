// The small kernels beside GEMMs that fetch their rows from the tokens themselves.
#include "runtime/kernels/cuda/warp.cuh"
#include "runtime/kernels/experts/kernels.h"
#include "runtime/kernels/fp8/cast.cuh"
#include "schema/fp8_blocks.h"

namespace mplan::gpu {
namespace {

__global__ void ListTokensKernel(ListTokensArgs args) {
  AwaitEarlierKernels();
  const int64_t pair = FlatIndex();
  if (pair < args.pairs && args.rows[pair] >= 0) args.out[args.rows[pair]] = pair / args.top_k;
}

__global__ void AddRowPartsKernel(AddRowPartsArgs args) {
  AwaitEarlierKernels();
  const int64_t row = FlatIndex();
  if (row >= (args.groups.offsets != nullptr ? args.groups.offsets[args.groups.count] : args.rows)) return;
  float sum = 0;
  for (int part = 0; part < args.count; ++part) sum += args.parts[part * args.rows + row];
  args.out[row] = sum;
}

// A warp takes a token, and most have no row.
template <bool kE5m2>
__global__ void WideningPermuteKernel(WideningPermuteArgs args) {
  AwaitEarlierKernels();
  const Fp8Matrix& x = args.x;
  const int64_t token = WarpIndex();
  for (int choice = 0; token < x.rows && choice < args.top_k; ++choice) {
    const int row = args.rows[token * args.top_k + choice];
#pragma unroll 4
    for (int col = Lane() * kChunk; row >= 0 && col < x.cols; col += kWarp * kChunk) {
      const float scale = x.scales[args.blockwise ? token * Fp8Blocks(x.cols) + col / kFp8Block : 0];
      const uint2 bytes = *reinterpret_cast<const uint2*>(x.data + token * x.cols + col);
      Store<Bf16, true>(args.out, row, col, Widen<kE5m2>(bytes) * scale);
    }
  }
}

}  // namespace

void Launch(const ListTokensArgs& args, cudaStream_t stream) {
  Run(ListTokensKernel, FlatGrid(args.pairs), stream, args);
}

void Launch(const AddRowPartsArgs& args, cudaStream_t stream) {
  Run(AddRowPartsKernel, FlatGrid(args.rows), stream, args);
}

void Launch(const WideningPermuteArgs& args, cudaStream_t stream) {
  Run(args.x.is_e5m2 ? WideningPermuteKernel<true> : WideningPermuteKernel<false>, WarpGrid(args.x.rows),
      stream, args);
}

}  // namespace mplan::gpu
