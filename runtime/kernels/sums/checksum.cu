#include "runtime/kernels/sums/checksum.cuh"
#include "runtime/kernels/sums/kernels.h"

namespace mplan::gpu {
namespace {

template <typename T, bool kWide>
__global__ void ChecksumKernel(ChecksumArgs args) {
  AwaitEarlierKernels();
  Checksums<1> sum;
  for (int64_t row = blockIdx.y; row < args.x.rows; row += gridDim.y) {
#pragma unroll 4
    for (int64_t first = FlatIndex() * kChunk; first < args.x.cols; first += ThreadsInGridRow() * kChunk)
      sum.Add<kWide>(0, Unpack(Load<kWide>(args.x.At<T>(row, first), args.x.cols - first)), first,
                     args.x.cols);
  }
  sum.AddTo(args.out);
  if (FlatIndex() == 0 && blockIdx.y == 0) ++args.out[1];
}

__global__ void RemainderChecksumKernel(RemainderChecksumArgs args) {
  AwaitEarlierKernels();
  Checksums<1> sum;
#pragma unroll 8
  for (int64_t i = FlatIndex(); i < args.count; i += ThreadsInGridRow())
    sum.AddTerm(0, RemainderTerm(args.remainders[i], i));
  sum.AddTo(args.out);
  if (FlatIndex() == 0) ++args.out[1];
}

}  // namespace

void Launch(const RemainderChecksumArgs& args, cudaStream_t stream) {
  Run(RemainderChecksumKernel, ChecksumGrid(args.count), stream, args);
}

void Launch(const ChecksumArgs& args, cudaStream_t stream) {
  const int64_t blocks = ChecksumGrid(args.x.rows * ChunksIn(args.x.cols)).blocks.x;
  const int64_t rows = std::min({args.x.rows, blocks, int64_t{UINT16_MAX}});
  const Grid grid = {dim3(blocks / rows, rows), dim3(kFlatThreads)};
  WithLayout(args.x.type, AllWide({args.x}),
             [&]<typename T, bool kWide>() { Run(ChecksumKernel<T, kWide>, grid, stream, args); });
}

}  // namespace mplan::gpu
