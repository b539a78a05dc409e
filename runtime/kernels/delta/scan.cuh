// The part of the delta rule that runs in order. A block takes one slice of one head through a sequence. Its
// first group of warps keeps the transposed state in registers, so all that it computes is transposed too.
// The second group only moves chunks in and results out.
#pragma once

#include "runtime/kernels/delta/chunk_head.cuh"

namespace mplan::gpu {

enum class Scan : uint8_t {
  kOutputs,
  kStates,     // For the backward pass: S and U.
  kGradients,  // From the last chunk to the first: those of S' and V.
};

template <typename T>
struct ScanStage {
  KeyTile<T> queries, keys, state;
  SquareTile<T> solve, scores;
  SquareTile<T> values;  // Or d_out. The chunk's result takes their place.
  ChunkDecays decays;
};

template <typename Engine, typename T>
inline constexpr int kScanStages = Engine::kSharedBytes / sizeof(ScanStage<T>);

template <typename Engine, typename T, Scan kScan>
__device__ void StepForward(ScanStage<T>& stage, Sums<kKeySize>& state) {
  const ChunkDecays& decays = stage.decays;
  const Operand<T, kKeySize> before = Rounded<T>(state);
  Sums<kTokens> recalled;
  Sums<kTokens> out;
  Engine::Dot(recalled, before, stage.keys, /*adds=*/false);
  if constexpr (kScan == Scan::kOutputs) {
    Engine::Dot(out, before, stage.queries, /*adds=*/false);
  } else {
    stage.state.Write(before);
  }
  const Operand<T, kTokens> values = stage.values.ReadTransposed();
  Engine::template Await<kScan == Scan::kOutputs ? 1 : 0>(recalled);

  Sums<kTokens> corrections;
  Engine::Dot(corrections, Operand<T, kTokens>::Of([&](int i) {
                return values[i] - decays.from_state[ColOf(i)] * recalled[i];
              }),
              stage.solve, /*adds=*/false);
  state.Each([&](float& value, int) { value *= decays.from_state[kTokens - 1]; });
  Engine::template Await<0>(corrections);

  Engine::Times(state,
                Operand<T, kTokens>::Of([&](int i) { return corrections[i] * decays.to_state[ColOf(i)]; }),
                stage.keys, /*adds=*/true);
  if constexpr (kScan == Scan::kOutputs) {
    Engine::template Await<1>(out);
    out.Each([&](float& value, int i) { value *= decays.from_state[ColOf(i)]; });
    Engine::Dot(out, Rounded<T>(corrections), stage.scores, /*adds=*/true);
    Engine::template Await<0>(state, out);
    stage.values.WriteTransposed(Rounded<T>(out));
  } else {
    stage.values.WriteTransposed(Rounded<T>(corrections));
    Engine::template Await<0>(state);
  }
}

template <typename Engine, typename T>
__device__ void StepBackward(ScanStage<T>& stage, Sums<kKeySize>& d_state) {
  const ChunkDecays& decays = stage.decays;
  const Operand<T, kKeySize> d_after = Rounded<T>(d_state);
  const Operand<T, kTokens> d_out = stage.values.ReadTransposed();
  Sums<kTokens> through_state;
  Sums<kTokens> through_out;
  Engine::Dot(through_state, d_after, stage.keys, /*adds=*/false);
  Engine::Times(through_out, d_out, stage.scores, /*adds=*/false);
  stage.state.Write(d_after);
  d_state.Each([&](float& value, int) { value *= decays.from_state[kTokens - 1]; });
  Engine::template Await<0>(through_state, through_out);

  const auto d_corrections = Operand<T, kTokens>::Of(
      [&](int i) { return through_out[i] + decays.to_state[ColOf(i)] * through_state[i]; });
  Sums<kTokens> d_values;
  Engine::Times(d_values, d_corrections, stage.solve, /*adds=*/false);
  Engine::Times(d_state,
                Operand<T, kTokens>::Of([&](int i) { return decays.from_state[ColOf(i)] * d_out[i]; }),
                stage.queries, /*adds=*/true);
  Engine::template Await<1>(d_values);
  Engine::Times(d_state,
                Operand<T, kTokens>::Of([&](int i) { return -decays.from_state[ColOf(i)] * d_values[i]; }),
                stage.keys, /*adds=*/true);
  stage.values.WriteTransposed(Rounded<T>(d_values));
  Engine::template Await<0>(d_state);
}

template <typename T, Scan kScan>
__device__ void LoadStage(const DeltaNetArgs& args, const ChunkHead<T>& chunk, int slice,
                          ScanStage<T>& stage) {
  stage.keys.template StartLoad<kGroupThreads>(chunk.Keys());
  stage.values.template StartLoad<kGroupThreads>(kScan == Scan::kGradients ? chunk.Slice(args.d_out, slice)
                                                                           : chunk.Values(slice));
  stage.solve.template StartLoad<kGroupThreads>(chunk.Square(args.solves));
  chunk.StartLoad(stage.decays);
  if constexpr (kScan != Scan::kStates) {
    stage.queries.template StartLoad<kGroupThreads>(chunk.Queries());
    stage.scores.template StartLoad<kGroupThreads>(chunk.Square(args.scores));
  }
}

template <typename T, Scan kScan>
__device__ void StoreStage(const DeltaNetArgs& args, const ChunkHead<T>& chunk, int slice,
                           ScanStage<T>& stage) {
  const Matrix& result = kScan == Scan::kOutputs  ? args.out
                         : kScan == Scan::kStates ? args.corrections
                                                  : args.d_values;
  stage.values.template Store<kGroupThreads>(chunk.Slice(result, slice));
  if constexpr (kScan != Scan::kOutputs)
    stage.state.template Store<kGroupThreads>(
        chunk.State(kScan == Scan::kStates ? args.states : args.d_states, slice));
}

// With three stages, one chunk is multiplied, the next arrives and the last leaves. With one, the groups take
// turns.
template <typename Engine, typename T, Scan kScan>
struct ScanPipeline {
  static constexpr int kStages = kScanStages<Engine, T>;
  static_assert(kStages == 1 || kStages == 3);
  static constexpr int kLag = kStages / 2;

  __device__ static ScanStage<T>& Stage(int step) {
    return SharedAs<ScanStage<T>[kStages]>()[step % kStages];
  }
  __device__ static void Meet() { ptx::Barrier<2 * kGroupThreads>(); }

  __device__ static void Compute(int steps) {
    Sums<kKeySize> state{};
    for (int step = 0; step < steps; ++step) {
      Meet();
      if constexpr (kScan == Scan::kGradients) {
        StepBackward<Engine>(Stage(step), state);
      } else {
        StepForward<Engine, T, kScan>(Stage(step), state);
      }
      if constexpr (kStages == 1) Meet();
    }
    if constexpr (kStages > 1) Meet();
  }

  __device__ static void Move(const DeltaNetArgs& args, int steps) {
    const int slice = static_cast<int>(blockIdx.y);
    const auto chunk_of = [&](int step) {
      const int first = static_cast<int>(blockIdx.x / args.value_heads) * steps;
      return ChunkHead<T>(args, first + (kScan == Scan::kGradients ? steps - 1 - step : step),
                          static_cast<int>(blockIdx.x % args.value_heads));
    };
    for (int step = 0; step < steps + kStages; ++step) {
      if (step >= kStages) StoreStage<T, kScan>(args, chunk_of(step - kStages), slice, Stage(step));
      if (step < steps) LoadStage<T, kScan>(args, chunk_of(step), slice, Stage(step));
      ptx::GroupCopies();
      ptx::AwaitCopies<kLag>();
      Engine::Publish();
      if (step < kLag || step >= steps + 2 * kLag) continue;
      Meet();
      if constexpr (kStages == 1) Meet();
    }
  }
};

template <typename Engine, typename T, Scan kScan>
__global__ void __launch_bounds__(2 * kGroupThreads) ScanKernel(const __grid_constant__ DeltaNetArgs args) {
  AwaitEarlierKernels();
  if (FromLane(threadIdx.x / kGroupThreads, 0) == 0) {
    ScanPipeline<Engine, T, kScan>::Compute(args.ChunksInSequence());
  } else {
    ScanPipeline<Engine, T, kScan>::Move(args, args.ChunksInSequence());
  }
}

template <typename Engine, typename T, Scan kScan>
void RunScan(const DeltaNetArgs& args, cudaStream_t stream) {
  Run(ScanKernel<Engine, T, kScan>,
      {dim3(args.batch * args.value_heads, CeilDiv(args.value_size, kSliceCols)), dim3(2 * kGroupThreads),
       kScanStages<Engine, T> * sizeof(ScanStage<T>)},
      stream, args);
}

}  // namespace mplan::gpu
