// These run between a layer's kernels in every captured micro-batch, so each is one short launch.
#include "runtime/kernels/capture/kernels.h"
#include "runtime/kernels/cuda/warp.cuh"
#include "runtime/kernels/routing/scores.cuh"

namespace mplan::gpu {
namespace {

// The block's first warp gets the sum over all its warps of each lane's value, added in their order.
__device__ float SumOverWarps(float value) {
  __shared__ float cells[kMaxSummedTokens][kWarp];
  cells[threadIdx.y][threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.y == 0) {
    for (unsigned warp = 1; warp < blockDim.y; ++warp) value += cells[warp][threadIdx.x];
  }
  __syncthreads();
  return value;
}

// A block takes one group, and each of its warps one token.
__global__ void __launch_bounds__(kMaxSummedTokens* kWarp) SumRouterKernel(SumRouterArgs args) {
  AwaitEarlierKernels();
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int experts = args.logits.cols;
  const TokenScores scores(args.logits, args.bias, token, args.sigmoid);
  if (args.term == RouterTerm::kEntropy) {
    const float sum = SumOverWarps(scores.Sum([&scores](int expert) {
      const float probability = scores.Probability(expert);
      return probability == 0 ? 0.0F : -probability * logf(probability);
    }));
    if (threadIdx.y == 0 && Lane() == 0) *args.out.At<float>(blockIdx.x, 0) = sum;
    return;
  }
  for (int first = 0; first < experts; first += kWarp) {
    const int expert = first + Lane();
    float term = 0;
    if (expert < experts)
      term = args.term == RouterTerm::kScores ? scores.Of(expert) : scores.Probability(expert);
    const float sum = SumOverWarps(term);
    if (threadIdx.y == 0 && expert < experts) *args.out.At<float>(blockIdx.x, expert) = sum;
  }
}

// A block takes one group. Sums of integers are the same in any order.
__global__ void CountChoicesKernel(CountChoicesArgs args) {
  AwaitEarlierKernels();
  const Choices& choices = args.choices;
  int32_t* chosen = args.chosen + int64_t{blockIdx.x} * args.experts;
  int32_t* kept = args.kept + int64_t{blockIdx.x} * args.experts;
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x)
    chosen[expert] = kept[expert] = 0;
  __syncthreads();
  const int64_t pairs = int64_t{choices.tokens} / args.groups * choices.top_k;
  const int64_t first = blockIdx.x * pairs;
  for (int64_t pair = first + threadIdx.x; pair < first + pairs; pair += blockDim.x) {
    const int64_t token_index = choices.global_positions[pair / choices.top_k] % choices.batch_tokens;
    const int expert = choices.experts[token_index * choices.top_k + pair % choices.top_k];
    atomicAdd(chosen + expert, 1);
    if (args.rows[pair] >= 0) atomicAdd(kept + expert, 1);
  }
}

// A block takes one token. Each thread knows the best of its own columns, and looks through them again only
// when that one has been taken, so the row is read little more than once.
template <typename T>
__global__ void TopLogitsKernel(TopLogitsArgs args) {
  AwaitEarlierKernels();
  const T* row = args.logits.At<T>(blockIdx.x, 0);
  const auto logit = [&](int col) {
    const float value = col < args.real_cols ? static_cast<float>(row[col]) : -INFINITY;
    return isnan(value) ? -INFINITY : value;
  };
  const auto best_below = [&](uint64_t bound) {
    uint64_t best = 0;
#pragma unroll 8
    for (int col = threadIdx.x; col < args.logits.cols; col += blockDim.x) {
      const uint64_t merit = Merit(logit(col), col);
      if (merit < bound && merit > best) best = merit;
    }
    return best;
  };
  uint64_t own = best_below(~uint64_t{0});
  for (int place = 0; place < args.values.cols; ++place) {
    const uint64_t best = BlockReduce(own, uint64_t{0}, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
    if (own == best) {
      const int col = ~static_cast<uint32_t>(best);
      *args.values.At<T>(blockIdx.x, place) = static_cast<T>(logit(col));
      args.columns[blockIdx.x * args.values.cols + place] = col;
      own = best_below(best);
    }
  }
}

}  // namespace

void Launch(const SumRouterArgs& args, cudaStream_t stream) {
  Run(SumRouterKernel, {dim3(args.out.rows), dim3(kWarp, args.logits.rows / args.out.rows)}, stream, args);
}

void Launch(const CountChoicesArgs& args, cudaStream_t stream) {
  Run(CountChoicesKernel, {dim3(args.groups), dim3(kFlatThreads)}, stream, args);
}

void Launch(const TopLogitsArgs& args, cudaStream_t stream) {
  WithType(args.logits.type, [&]<typename T>() {
    Run(TopLogitsKernel<T>, {dim3(args.logits.rows), dim3(kFlatThreads)}, stream, args);
  });
}

}  // namespace mplan::gpu
