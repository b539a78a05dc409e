#include "runtime/kernels/attention/kernels.h"
#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/random.h"

namespace mplan::gpu {
namespace {

__global__ void AttentionSeedKernel(AttentionSeedArgs args) {
  AwaitEarlierKernels();
  args.out[0] = Philox(args.key, args.global_positions[0], args.head_run).low >> 1;
  args.out[1] = 0;
}

template <typename T, bool kWide>
__global__ void SumHeadsKernel(SumHeadsArgs args) {
  AwaitEarlierKernels();
  const auto [index, col] = PlaceInChunkGrid(args.size);
  const int64_t row = index / args.heads, head = index % args.heads;
  if (row >= args.rows) return;
  const T* first =
      static_cast<const T*>(args.x.data) + row * args.x.stride + head * args.terms * args.pitch + col;
  Floats sum;
#pragma unroll 8
  for (int64_t term = 0; term < args.terms; ++term)
    sum = sum + Unpack(Load<kWide>(first + term * args.pitch, args.size - col));
  Store<kWide>(static_cast<T*>(args.out.data) + row * args.out.stride + head * args.size + col,
               args.size - col, sum);
}

// Each of a head's two parts starts a chunk.
MPLAN_PORTABLE int64_t PaddedHeadSize(const ShareKeyArgs& args) {
  return (ChunksIn(args.shared.cols) + ChunksIn(args.own_size)) * kChunk;
}

template <typename T, bool kWide>
__global__ void ShareKeyKernel(ShareKeyArgs args, int64_t heads) {
  AwaitEarlierKernels();
  const auto [index, col] = PlaceInChunkGrid(PaddedHeadSize(args));
  if (index >= args.x.rows * heads) return;
  const int64_t own_col = col - ChunksIn(args.shared.cols) * kChunk;
  const bool is_own = own_col >= 0;
  const int64_t left = is_own ? args.own_size - own_col : args.shared.cols - col;
  const T* from =
      is_own ? args.x.At<T>(0, index * args.own_size + own_col) : args.shared.At<T>(index / heads, col);
  T* to = args.out.At<T>(
      0, index * (args.shared.cols + args.own_size) + (is_own ? args.shared.cols + own_col : col));
  Store<kWide>(to, left, Unpack(Load<kWide>(from, left)));
}

// cuDNN takes only aligned operands, so these are always wide.
template <typename T>
__global__ void MergeKeyGradientsKernel(MergeKeyGradientsArgs args) {
  AwaitEarlierKernels();
  const auto [row, col] = PlaceInChunkGrid(args.early.cols);
  if (row >= args.batch * args.keys) return;
  const int64_t key = row % args.keys;
  const bool early = args.early_keys.Holds(key), late = args.late_keys.Holds(key);
  if (late && !early) return;
  T* const chunk = static_cast<T*>(args.gradient) + row * args.stride + col;
  Floats sum = late ? Unpack(Load<true>(chunk, kChunk)) : Floats{};
  if (early) {
    const int64_t early_row = row / args.keys * args.early_keys.count + key - args.early_keys.first;
    sum = sum + Unpack(Load<T, true>(args.early, early_row, col));
  }
  Store<true>(chunk, kChunk, sum);
}

}  // namespace

void Launch(const AttentionSeedArgs& args, cudaStream_t stream) {
  Run(AttentionSeedKernel, {}, stream, args);
}

void Launch(const SumHeadsArgs& args, cudaStream_t stream) {
  const bool wide = AllWide({{args.x.data, args.type, 1, args.x.stride | args.pitch},
                             {args.out.data, args.type, 1, args.out.stride | args.size}});
  WithLayout(args.type, wide, [&]<typename T, bool kWide>() {
    Run(SumHeadsKernel<T, kWide>, ChunkGrid(args.rows * args.heads, args.size), stream, args);
  });
}

void Launch(const ShareKeyArgs& args, cudaStream_t stream) {
  const int64_t heads = args.x.cols / args.own_size;
  WithLayout(args.x.type, AllWide({args.x, args.shared, args.out}) && args.own_size % kChunk == 0,
             [&]<typename T, bool kWide>() {
               Run(ShareKeyKernel<T, kWide>, ChunkGrid(args.x.rows * heads, PaddedHeadSize(args)), stream,
                   args, heads);
             });
}

void Launch(const MergeKeyGradientsArgs& args, cudaStream_t stream) {
  WithType(args.early.type, [&]<typename T>() {
    Run(MergeKeyGradientsKernel<T>, ChunkGrid(args.batch * args.keys, args.early.cols), stream, args);
  });
}

}  // namespace mplan::gpu
