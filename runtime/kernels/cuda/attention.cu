// What cuDNN's attention leaves to us: its dropout seed and the sum of key gradients.
#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/random.h"

namespace mplan::gpu {
namespace {

__global__ void AttentionSeedKernel(AttentionSeedArgs args) {
  AwaitEarlierKernels();
  args.out[0] = Philox(args.key, args.token_ids[0], args.head_run).low >> 1;
  args.out[1] = 0;
}

// cuDNN takes only aligned operands, so these are always wide.
template <typename T>
__global__ void MergeKeyGradientsKernel(MergeKeyGradientsArgs args) {
  AwaitEarlierKernels();
  const auto [row, col] = PlaceInChunkGrid(args.d_kv.cols);
  if (row >= args.d_kv.rows) return;
  const int64_t keys = args.d_kv.rows / args.batch;
  const int64_t early_keys = args.early.rows / args.batch;
  const int64_t key = row % keys;
  if (key >= args.written) {
    Store<T, true>(args.d_kv, row, col, Floats{});
  } else if (key < early_keys) {
    const Chunk<T> early = Load<T, true>(args.early, row / keys * early_keys + key, col);
    Store<T, true>(args.d_kv, row, col, Unpack(Load<T, true>(args.d_kv, row, col)) + Unpack(early));
  }
}

}  // namespace

void Launch(const AttentionSeedArgs& args, cudaStream_t stream) {
  Run(AttentionSeedKernel, {}, stream, args);
}

void Launch(const MergeKeyGradientsArgs& args, cudaStream_t stream) {
  WithType(args.d_kv.type, [&]<typename T>() {
    Run(MergeKeyGradientsKernel<T>, ChunkGrid(args.d_kv.rows, args.d_kv.cols), stream, args);
  });
}

}  // namespace mplan::gpu
