#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/movement/kernels.h"

namespace mplan::gpu {
namespace {

// A thread moves one Unit of `out`. Divisions in 64 bits would make it slower than the memory.
template <typename Unit, typename Index>
__global__ void CopyKernel(CopyArgs args) {
  AwaitEarlierKernels();
  const Index width = args.width, across = width / sizeof(Unit);
  if (FlatIndex() >= args.rows * across) return;
  const Index index = FlatIndex();
  const Index row = index / across;
  const Index byte = index % across * sizeof(Unit);
  int64_t x_row = row;
  int64_t x_byte = byte;
  if (args.sources != nullptr) {
    const Index tile_rows = args.tile_rows, tile_width = args.tile_width, tiles_across = args.x_tiles_across;
    const Index source = args.sources[row / tile_rows * (width / tile_width) + byte / tile_width];
    x_row = source / tiles_across * args.tile_rows + row % tile_rows;
    x_byte = source % tiles_across * args.tile_width + byte % tile_width;
  }
  *reinterpret_cast<Unit*>(args.out + row * args.out_stride + byte) =
      *reinterpret_cast<const Unit*>(args.x + x_row * args.x_stride + x_byte);
}

template <typename Unit>
bool TryCopy(const CopyArgs& args, cudaStream_t stream) {
  const uint64_t offsets = reinterpret_cast<uintptr_t>(args.x) | reinterpret_cast<uintptr_t>(args.out) |
                           args.width | args.x_stride | args.out_stride | args.tile_width;
  if (offsets % sizeof(Unit) != 0) return false;
  const int64_t units = args.rows * args.width / sizeof(Unit);
  const bool is_small = std::max({units, args.width, args.x_tiles_across}) <= UINT32_MAX;
  Run(is_small ? CopyKernel<Unit, uint32_t> : CopyKernel<Unit, int64_t>, FlatGrid(units), stream, args);
  return true;
}

template <typename T, bool kWide>
__global__ void FillKernel(FillArgs args) {
  AwaitEarlierKernels();
  const int64_t first = FlatIndex() * kChunk;
  const int64_t left = args.out.rows * args.out.cols - first;
  if (left <= 0) return;
  Floats values;
  int place = static_cast<int>(first % args.period);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    values[i] = args.values[place];
    if (++place == args.period) place = 0;
  }
  Store<kWide>(args.out.At<T>(0, first), left, values);
}

}  // namespace

void Launch(const ZeroArgs& args, cudaStream_t stream) {
  Check(cudaMemsetAsync(args.out, 0, args.bytes, stream), "zero a tensor");
}

void Launch(const FillArgs& args, cudaStream_t stream) {
  WithLayout(args.out.type, AllWide({args.out}), [&]<typename T, bool kWide>() {
    Run(FillKernel<T, kWide>, ChunkGrid(1, args.out.rows * args.out.cols), stream, args);
  });
}

// A kernel even for contiguous tensors: within a graph, cudaMemcpyAsync is slower.
void Launch(const CopyArgs& args, cudaStream_t stream) {
  if (!TryCopy<uint4>(args, stream) && !TryCopy<uint16_t>(args, stream)) TryCopy<uint8_t>(args, stream);
}

void Launch(const HostCopyArgs& args, cudaStream_t stream) {
  Check(cudaMemcpyAsync(args.out, args.x, args.bytes, cudaMemcpyDefault, stream), "copy to or from the host");
}

}  // namespace mplan::gpu
