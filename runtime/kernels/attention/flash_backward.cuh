// Flash attention's backward pass. One kernel keeps the queries and walks over the keys, and another does the
// reverse. Each works out the weights again, which spares the atomic sums of a single pass.
#pragma once

#include "runtime/kernels/attention/flash_walk.cuh"

namespace mplan::gpu {

// Which gradients a kernel finds. Those of wide keys and values do not fit its registers together.
enum class FlashPass : uint8_t { kQueries, kKeys, kValues, kKeysAndValues };

// "Scoring" are the queries or the keys, and "weighed" are d_out or the values.
template <typename Tiling>
struct FlashBackwardTiles {
  using T = typename Tiling::T;
  Tile<T, Tiling::kRows, Tiling::kQk> own_scoring;  // These two end as the gradients.
  Tile<T, Tiling::kRows, Tiling::kV> own_weighed;
  Tile<T, Tiling::kCols, Tiling::kQk> scoring[2];
  Tile<T, Tiling::kCols, Tiling::kV> weighed[2];
  RowTerms terms[2][Tiling::kCols];
};

template <typename Tiling, FlashPass kPass>
class FlashBackward {
  using Engine = typename Tiling::Engine;
  using T = typename Tiling::T;
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kCols = Tiling::kCols;
  static constexpr bool kOfQueries = kPass == FlashPass::kQueries;
  static constexpr bool kFindsScoring = kPass != FlashPass::kValues;
  static constexpr bool kFindsValues = kPass == FlashPass::kValues || kPass == FlashPass::kKeysAndValues;

 public:
  MPLAN_PORTABLE static int Heads(const FlashArgs& args) {
    return kOfQueries ? args.heads : args.kv_heads * args.splits;
  }

  __device__ explicit FlashBackward(const FlashArgs& args)
      : args_(args),
        tiles_(SharedAs<FlashBackwardTiles<Tiling>>()),
        walk_(args, kOfQueries ? args.queries : args.keys, kOfQueries ? args.keys : args.queries,
              Heads(args)),
        kv_head_(walk_.head() / (Heads(args) / args.kv_heads)) {}

  __device__ void Run() {
    // The query heads that this block sums over.
    const int heads = args_.heads / Heads(args_);
    const int end_head = (walk_.head() + 1) * heads;
    Cursor next = {end_head - heads, walk_.first_col()};
    if (next.col < walk_.end_col()) {
      LoadOwn();
      LoadStep(next, 0);
      for (int stage = 0; next.head < end_head; stage ^= 1) {
        const Cursor now = next;
        next = now.col + kCols < walk_.end_col() ? Cursor{now.head, now.col + kCols}
                                                 : Cursor{now.head + 1, walk_.first_col()};
        Step(now, stage, [&] {
          if (next.head < end_head) LoadStep(next, stage ^ 1);
        });
      }
    }
    StoreGradients();
  }

 private:
  struct Cursor {
    int head;
    int col;
  };

  __device__ const RowTerms* TermsOf(int head) const {
    return args_.row_terms + (walk_.sequence() * args_.heads + head) * args_.queries.rows;
  }

  __device__ void LoadOwn() {
    const int head = kOfQueries ? walk_.head() : kv_head_;
    tiles_.own_scoring.template StartLoad<kThreads>(
        walk_.Own(kOfQueries ? args_.q : args_.k, head, args_.qk_size));
    if constexpr (kFindsScoring) {
      tiles_.own_weighed.template StartLoad<kThreads>(
          walk_.Own(kOfQueries ? args_.d_out : args_.v, head, args_.v_size));
    }
    if constexpr (kOfQueries) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        own_terms_[half] = walk_.Holds(half) ? TermsOf(head)[walk_.Row(half)] : RowTerms{};
    }
  }

  __device__ void LoadStep(Cursor at, int stage) {
    const int head = kOfQueries ? kv_head_ : at.head;
    tiles_.scoring[stage].template StartLoad<kThreads>(
        walk_.Other(kOfQueries ? args_.k : args_.q, head, args_.qk_size, at.col));
    tiles_.weighed[stage].template StartLoad<kThreads>(
        walk_.Other(kOfQueries ? args_.v : args_.d_out, head, args_.v_size, at.col));
    if (!kOfQueries && threadIdx.x < kCols) {
      const int query = at.col + static_cast<int>(threadIdx.x);
      ptx::StartCopy<sizeof(RowTerms)>(&tiles_.terms[stage][threadIdx.x], TermsOf(head) + query,
                                       query < walk_.end_col());
    }
  }

  __device__ void Step(Cursor at, int stage, const auto& load_next) {
    const bool drops = args_.dropout.probability > 0;
    uint64_t kept = 0;
    if (drops) {
      kept = kOfQueries ? walk_.KeptKeys(args_.dropout, at.head, at.col)
                        : walk_.KeptQueries(args_.dropout, at.head, at.col);
    }
    const auto terms = [&](int i) {
      return kOfQueries ? own_terms_[HalfOf(i)] : tiles_.terms[stage][ColOf(i)];
    };
    AwaitTiles<Engine>();
    Sums<kCols> weights;
    Sums<kCols> d_weights;
    if constexpr (!Engine::kIsAsynchronous) load_next();
    Engine::Dot(weights, tiles_.own_scoring, tiles_.scoring[stage], /*adds=*/false);
    if constexpr (kFindsScoring)
      Engine::Dot(d_weights, tiles_.own_weighed, tiles_.weighed[stage], /*adds=*/false);
    if constexpr (Engine::kIsAsynchronous) load_next();
    Engine::template Await<kFindsScoring ? 1 : 0>(weights);
    walk_.Mask(weights, at.col);
    const float scale = args_.scale * kLog2E;
    weights.Each([&](float& weight, int i) { weight = ptx::Exp2(weight * scale - terms(i).log2_sum); });

    if constexpr (kFindsValues) {
      Operand<T, kCols> applied = Rounded<T>(weights);
      if (drops)
        applied = Operand<T, kCols>::Of([&](int i) { return (kept >> i & 1) != 0 ? weights[i] : 0; });
      Engine::Times(d_values_, applied, tiles_.weighed[stage], /*adds=*/true);
    }
    if constexpr (kFindsScoring) {
      Engine::template Await<kFindsValues ? 1 : 0>(d_weights);
      if (drops)
        d_weights.Each([&](float& value, int i) { value = (kept >> i & 1) != 0 ? value * Boost() : 0; });
      const auto d_scores =
          Operand<T, kCols>::Of([&](int i) { return weights[i] * (d_weights[i] - terms(i).expected); });
      Engine::Times(d_scoring_, d_scores, tiles_.scoring[stage], /*adds=*/true);
      Engine::template Await<0>(d_scoring_);
    }
    if constexpr (kFindsValues) Engine::template Await<0>(d_values_);
  }

  __device__ float Boost() const { return __fdividef(1, 1 - args_.dropout.probability); }

  __device__ void StoreGradients() {
    __syncthreads();
    if constexpr (kFindsScoring)
      tiles_.own_scoring.Write(
          Operand<T, Tiling::kQk>::Of([&](int i) { return d_scoring_[i] * args_.scale; }));
    if constexpr (kFindsValues)
      tiles_.own_weighed.Write(Operand<T, Tiling::kV>::Of([&](int i) { return d_values_[i] * Boost(); }));
    __syncthreads();
    if constexpr (kFindsScoring) {
      tiles_.own_scoring.template Store<kThreads>(
          walk_.Own(kOfQueries ? args_.d_q : args_.d_k, walk_.head(), args_.qk_size));
    }
    if constexpr (kFindsValues)
      tiles_.own_weighed.template Store<kThreads>(walk_.Own(args_.d_v, walk_.head(), args_.v_size));
  }

  const FlashArgs& args_;
  FlashBackwardTiles<Tiling>& tiles_;
  const FlashWalk<Tiling> walk_;
  const int kv_head_;
  RowTerms own_terms_[2] = {};
  Sums<Tiling::kQk> d_scoring_{};
  Sums<Tiling::kV> d_values_{};
};

template <typename Tiling, FlashPass kPass>
__global__ void __launch_bounds__(Tiling::kThreads)
    FlashBackwardKernel(const __grid_constant__ FlashArgs args) {
  AwaitEarlierKernels();
  FlashBackward<Tiling, kPass>(args).Run();
}

template <typename Tiling, FlashPass kPass>
void RunFlashPass(const FlashArgs& args, cudaStream_t stream) {
  constexpr size_t kBytes = sizeof(FlashBackwardTiles<Tiling>);
  static_assert(kBytes <= Tiling::Engine::kSharedBytes);
  const FlashSide& side = kPass == FlashPass::kQueries ? args.queries : args.keys;
  Run(FlashBackwardKernel<Tiling, kPass>,
      FlashGrid<Tiling>(args, side, FlashBackward<Tiling, kPass>::Heads(args), kBytes), stream, args);
}

template <typename OfQueries, typename OfKeys>
void RunFlashBackward(const FlashArgs& args, cudaStream_t stream) {
  PlanBlocks(args, /*of_keys=*/false, OfQueries::kRows, stream);
  PlanBlocks(args, /*of_keys=*/true, OfKeys::kRows, stream);
  FindRowTerms(args, stream);
  RunFlashPass<OfQueries, FlashPass::kQueries>(args, stream);
  if constexpr (OfKeys::kQk + OfKeys::kV <= 256) {
    RunFlashPass<OfKeys, FlashPass::kKeysAndValues>(args, stream);
  } else {
    RunFlashPass<OfKeys, FlashPass::kKeys>(args, stream);
    RunFlashPass<OfKeys, FlashPass::kValues>(args, stream);
  }
}

}  // namespace mplan::gpu
