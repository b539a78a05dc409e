// Flash attention's forward pass. As in FlashAttention-3 (Shah et al., 2024), a step's softmax runs while the
// tensor cores weigh the values of the step before.
#pragma once

#include "runtime/kernels/attention/flash_walk.cuh"

namespace mplan::gpu {

template <typename Tiling>
struct FlashForwardTiles {
  using T = typename Tiling::T;
  Tile<T, Tiling::kRows, Tiling::kQk> q;  // And in the end the result.
  Tile<T, Tiling::kCols, Tiling::kQk> k[2];
  Tile<T, Tiling::kCols, Tiling::kV> v[2];
};

// Of a thread's two rows.
struct RunningSoftmax {
  float scale;                             // From a score to its power of two.
  float most[2] = {-INFINITY, -INFINITY};  // Of the scores.
  float sum[2] = {};                       // Of this thread's weights.
  float shrink[2] = {};                    // What the last step's larger scores do to all earlier weights.

  // Turns scores into weights.
  template <int kCols>
  __device__ void Take(Sums<kCols>& scores) {
    float top[2] = {most[0], most[1]};
    scores.Each([&](float score, int i) { top[HalfOf(i)] = fmaxf(top[HalfOf(i)], score); });
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = RowMax(top[half]);
      // A row may have seen no key yet.
      shift[half] = top[half] == -INFINITY ? 0 : top[half] * scale;
      shrink[half] = ptx::Exp2(__fmul_rn(most[half], scale) - shift[half]);
      most[half] = top[half];
      sum[half] *= shrink[half];
    }
    scores.Each([&](float& score, int i) {
      score = ptx::Exp2(score * scale - shift[HalfOf(i)]);
      sum[HalfOf(i)] += score;
    });
  }
};

template <typename Tiling>
__global__ void __launch_bounds__(Tiling::kThreads)
    FlashForwardKernel(const __grid_constant__ FlashArgs args) {
  using Engine = typename Tiling::Engine;
  using T = typename Tiling::T;
  constexpr int kThreads = Tiling::kThreads;
  constexpr int kCols = Tiling::kCols;
  auto& tiles = SharedAs<FlashForwardTiles<Tiling>>();
  AwaitEarlierKernels();
  const FlashWalk<Tiling> walk(args, args.queries, args.keys, args.heads);
  const int kv_head = walk.head() / (args.heads / args.kv_heads);
  const auto keys_from = [&](int col) { return walk.Other(args.k, kv_head, args.qk_size, col); };
  tiles.q.template StartLoad<kThreads>(walk.Own(args.q, walk.head(), args.qk_size));
  tiles.k[0].template StartLoad<kThreads>(keys_from(walk.first_col()));

  RunningSoftmax softmax{.scale = args.scale * kLog2E};
  Sums<Tiling::kV> out{};
  Operand<T, kCols> weights;
  int stage = 0;
  const auto step = [&]<bool kFirst>(int col) {
    const bool drops = args.dropout.probability > 0;
    const uint64_t kept = drops ? walk.KeptKeys(args.dropout, walk.head(), col) : 0;
    AwaitTiles<Engine>();
    const auto load_next = [&] {
      if (col + kCols < walk.end_col())
        tiles.k[stage ^ 1].template StartLoad<kThreads>(keys_from(col + kCols));
      tiles.v[stage].template StartLoad<kThreads>(walk.Other(args.v, kv_head, args.v_size, col));
    };
    Sums<kCols> scores;
    if constexpr (!Engine::kIsAsynchronous) load_next();
    Engine::Dot(scores, tiles.q, tiles.k[stage], /*adds=*/false);
    if constexpr (Engine::kIsAsynchronous) load_next();
    if constexpr (!kFirst) Engine::Times(out, weights, tiles.v[stage ^ 1], /*adds=*/true);
    Engine::template Await<kFirst ? 0 : 1>(scores);
    walk.Mask(scores, col);
    softmax.Take(scores);
    if (drops) scores.Each([&](float& weight, int i) { weight = (kept >> i & 1) != 0 ? weight : 0; });
    if constexpr (!kFirst) {
      Engine::template Await<0>(out, scores);
      out.Each([&](float& value, int i) { value *= softmax.shrink[HalfOf(i)]; });
    }
    weights = Rounded<T>(scores);
    stage ^= 1;
  };
  step.template operator()<true>(walk.first_col());
  for (int col = walk.first_col() + kCols; col < walk.end_col(); col += kCols)
    step.template operator()<false>(col);
  AwaitTiles<Engine>();
  Engine::Times(out, weights, tiles.v[stage ^ 1], /*adds=*/true);

  float share[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = RowSum(softmax.sum[half]);
    share[half] = __fdividef(1, sum * (1 - args.dropout.probability));
    if (walk.Holds(half) && Lane() % 4 == 0) {
      args.stats[(walk.sequence() * args.heads + walk.head()) * args.queries.rows + walk.Row(half)] =
          softmax.most[half] * args.scale + __logf(sum);
    }
  }
  Engine::template Await<0>(out);
  tiles.q.Write(Operand<T, Tiling::kV>::Of([&](int i) { return out[i] * share[HalfOf(i)]; }));
  __syncthreads();
  tiles.q.template Store<kThreads>(walk.Own(args.out, walk.head(), args.v_size));
}

template <typename Tiling>
void RunFlashForward(const FlashArgs& args, cudaStream_t stream) {
  constexpr size_t kBytes = sizeof(FlashForwardTiles<Tiling>);
  static_assert(kBytes <= Tiling::Engine::kSharedBytes);
  PlanBlocks(args, /*of_keys=*/false, Tiling::kRows, stream);
  Run(FlashForwardKernel<Tiling>, FlashGrid<Tiling>(args, args.queries, args.heads, kBytes), stream, args);
}

}  // namespace mplan::gpu
