// From a micro-batch of samples to a rank's tokens.
#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/tokens/kernels.h"

namespace mplan::gpu {
namespace {

struct Origin {
  int64_t sample;
  int64_t position;
  const int32_t* token;
};

// Of one of the rank's rows.
__device__ Origin OriginOf(const auto& args, int64_t row) {
  const int64_t kept = args.seq_length / args.members;
  const int64_t sample = row / kept;
  int64_t position = row % kept;
  if (args.members > 1) {
    const int64_t piece = kept / 2;
    position =
        position % piece + piece * (position < piece ? args.member : 2 * args.members - 1 - args.member);
  }
  return {sample, position, args.samples + sample * (args.seq_length + 1) + position};
}

__global__ void SplitBatchKernel(SplitBatchArgs args) {
  AwaitEarlierKernels();
  const int64_t row = FlatIndex();
  if (row >= args.rows) return;
  const Origin origin = OriginOf(args, row);
  args.tokens[row] = origin.token[0];
  args.labels[row] = origin.token[1];
  args.positions[row] = static_cast<int32_t>(origin.position);
  args.global_positions[row] = args.sample_ids[origin.sample] * args.seq_length + origin.position;
}

__global__ void ShiftBatchKernel(ShiftBatchArgs args) {
  AwaitEarlierKernels();
  const int64_t row = FlatIndex();
  if (row >= args.rows) return;
  const Origin origin = OriginOf(args, row);
  const auto ahead = [&](int steps) {
    return origin.position + steps <= args.seq_length ? origin.token[steps] : 0;
  };
  bool ignored = origin.position + args.distance >= args.seq_length;
  for (int steps = 0; steps <= args.distance; ++steps)
    ignored |=
        (steps < args.distance ? args.within_documents : args.masks_ends) && ahead(steps) == args.end_token;
  args.tokens[row] = ahead(args.distance);
  args.labels[row] = ahead(args.distance + 1);
  args.ignored[row] = ignored ? 1.0F : 0.0F;
}

// A block takes a tile of one sequence, and first finds the last end before that tile.
__global__ void FindDocumentsKernel(FindDocumentsArgs args, unsigned tiles) {
  AwaitEarlierKernels();
  const int64_t sample = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * kFlatThreads;
  const int32_t* tokens = args.samples + sample * (args.seq_length + 1);
  int start = 0;
  for (int i = threadIdx.x; i < first; i += kFlatThreads) start = tokens[i] == args.end_token ? i + 1 : start;
  start = BlockReduce(start, 0, [](int a, int b) { return max(a, b); });

  const int position = first + threadIdx.x;
  if (position >= args.seq_length) return;
  const int kept = args.seq_length / args.members;
  int place = position;
  if (args.members > 1) {
    const int piece = position / (kept / 2);
    if (piece != args.member && piece != 2 * args.members - 1 - args.member) return;
    place = position % (kept / 2) + (piece == args.member ? 0 : kept / 2);
  }
  for (int i = first; i < position; ++i) start = tokens[i] == args.end_token ? i + 1 : start;
  args.positions[sample * kept + place] = position - start;
  args.ends[sample * kept + place] = tokens[position] == args.end_token ? 1.0F : 0.0F;
}

}  // namespace

void Launch(const SplitBatchArgs& args, cudaStream_t stream) {
  Run(SplitBatchKernel, FlatGrid(args.rows), stream, args);
}

void Launch(const ShiftBatchArgs& args, cudaStream_t stream) {
  Run(ShiftBatchKernel, FlatGrid(args.rows), stream, args);
}

void Launch(const FindDocumentsArgs& args, cudaStream_t stream) {
  const unsigned tiles = CeilDiv(args.seq_length, kFlatThreads);
  Run(FindDocumentsKernel, {dim3(args.batch * tiles), dim3(kFlatThreads)}, stream, args, tiles);
}

}  // namespace mplan::gpu
