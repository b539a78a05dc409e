// The gradients of a chunk's queries, keys and gates, once the scans have left S, U, dS' and dV. With
//   W = (d_out U^T) * D   and   N = -(dV U^T) * D below the diagonal,
//   dQ = from_state d_out S^T + W K,
//   dK = (N K - from_state dV S^T) + to_state U dS'^T + (W^T Q + N^T K).
// A token's decay scales all that passes it, so its gradient follows from the products of these parts with Q
// and K: what tokens read, what they leave in the state, and what they give to later tokens of the chunk.
#pragma once

#include "runtime/kernels/delta/chunk_head.cuh"

namespace mplan::gpu {

template <typename T>
struct GradientTiles {
  KeyTile<T> queries, keys;
  KeyTile<T> state, d_state;      // A slice of each. They end as dQ and dK.
  SquareTile<T> d_out, d_values;  // A slice of each. They end as W and N.
  SquareTile<T> corrections;
  ChunkDecays decays;
  float passed[kTokens];  // What a token reads, less what it gives.
  float left[kTokens];
  float written[kTokens];                // dV . U
  float carried[kGroupThreads / kWarp];  // dS' . S
};

// One number for each of a thread's two rows, of which it has a quarter.
struct RowParts {
  float of_half[2] = {};

  template <typename T, int kCols>
  __device__ void Add(float factor, const Operand<T, kCols>& a, const auto& b) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) sums[HalfOf(i)] += a[i] * b[i];
    of_half[0] += factor * sums[0];
    of_half[1] += factor * sums[1];
  }

  __device__ void Store(float* rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = RowSum(of_half[half]);
      if (Lane() % 4 == 0) rows[RowOfHalf(half)] = sum;
    }
  }
};

template <typename T>
__device__ Operand<T, kSliceCols> ScaledRows(const SquareTile<T>& tile, const float* scales, float sign) {
  const Operand<T, kSliceCols> rows = tile.Read();
  return Operand<T, kSliceCols>::Of([&](int i) { return sign * scales[RowOf(i)] * rows[i]; });
}

// This thread's share.
template <typename T>
__device__ float InnerProduct(const KeyTile<T>& a, const KeyTile<T>& b) {
  float sum = 0;
  for (int first = static_cast<int>(threadIdx.x) * kChunk; first < kGroupRows * kKeySize;
       first += kGroupThreads * kChunk) {
    const Floats x = Unpack(Load<true>(a.elements + first, kChunk));
    const Floats y = Unpack(Load<true>(b.elements + first, kChunk));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum += x[i] * y[i];
  }
  return sum;
}

// By one warp.
template <typename T>
__device__ void FindGateGradients(const DeltaNetArgs& args, const ChunkHead<T>& chunk,
                                  const GradientTiles<T>& tiles) {
  const auto flow_of = [&](int token) { return tiles.left[token] - tiles.passed[token]; };
  float d_log_decay = WarpSum(tiles.passed[2 * Lane()] + tiles.passed[2 * Lane() + 1]) +
                      SumBeforeLane(flow_of(2 * Lane()) + flow_of(2 * Lane() + 1));
  for (const float part : tiles.carried) d_log_decay += tiles.decays.from_state[kTokens - 1] * part;
  float d_a_log = 0;
  float d_dt_bias = 0;
  for (int token = 2 * Lane(); token < 2 * Lane() + 2 && chunk.Holds(token); ++token) {
    const Gate gate = chunk.GateOf(token);
    const float d = tiles.decays.start[token] == token ? 0 : d_log_decay;
    const float d_step = d * gate.rate / (1 + expf(-gate.step));
    T* const d_gate = chunk.GateIn(args.d_gates, token);
    // dV and U each have a factor beta, and (1 - beta) / beta is exp(-b). The bound keeps that finite.
    d_gate[0] = static_cast<T>(tiles.written[token] * expf(-fmaxf(gate.b, -80)));
    d_gate[args.value_heads] = static_cast<T>(d_step);
    d_a_log += d * gate.LogDecay();
    d_dt_bias += d_step;
    d_log_decay += flow_of(token);
  }
  d_a_log = WarpSum(d_a_log);
  d_dt_bias = WarpSum(d_dt_bias);
  if (Lane() != 0) return;
  args.partial_d_a_log[chunk.index()] = d_a_log;
  args.partial_d_dt_bias[chunk.index()] = d_dt_bias;
}

template <typename Engine, typename T>
__global__ void __launch_bounds__(kGroupThreads)
    ChunkGradientsKernel(const __grid_constant__ DeltaNetArgs args) {
  auto& tiles = SharedAs<GradientTiles<T>>();
  const ChunkDecays& decays = tiles.decays;
  AwaitEarlierKernels();
  const ChunkHead<T> chunk(args);
  tiles.queries.template StartLoad<kGroupThreads>(chunk.Queries());
  tiles.keys.template StartLoad<kGroupThreads>(chunk.Keys());
  chunk.StartLoad(tiles.decays);

  Sums<kKeySize> d_queries{}, d_keys{};
  Sums<kTokens> w{}, n{};
  // The parts of dK share their registers, so each one's product with K is the difference that it makes.
  RowParts passed, left, written;
  float carried = 0;
  for (int slice = 0; slice * kSliceCols < args.value_size; ++slice) {
    tiles.d_out.template StartLoad<kGroupThreads>(chunk.Slice(args.d_out, slice));
    tiles.d_values.template StartLoad<kGroupThreads>(chunk.Slice(args.d_values, slice));
    tiles.corrections.template StartLoad<kGroupThreads>(chunk.Slice(args.corrections, slice));
    tiles.state.template StartLoad<kGroupThreads>(chunk.State(args.states, slice));
    tiles.d_state.template StartLoad<kGroupThreads>(chunk.State(args.d_states, slice));
    AwaitTiles<Engine>();
    written.Add(1, tiles.d_values.Read(), tiles.corrections.Read());
    if (slice > 0) left.Add(-1, tiles.keys.Read(), d_keys);
    Engine::Times(d_keys, ScaledRows(tiles.corrections, decays.to_state, 1), tiles.d_state, /*adds=*/true);
    Engine::Dot(w, tiles.d_out, tiles.corrections, /*adds=*/true);
    Engine::Dot(n, tiles.d_values, tiles.corrections, /*adds=*/true);
    carried += InnerProduct(tiles.state, tiles.d_state);
    Engine::template Await<0>(d_keys, w, n);
    left.Add(1, tiles.keys.Read(), d_keys);
    Engine::Times(d_queries, ScaledRows(tiles.d_out, decays.from_state, 1), tiles.state, /*adds=*/true);
    Engine::Times(d_keys, ScaledRows(tiles.d_values, decays.from_state, -1), tiles.state, /*adds=*/true);
    Engine::template Await<0>(d_queries, d_keys);
    __syncthreads();
  }

  w.Each([&](float& value, int i) {
    const float decay = DecayAt(decays, i);
    value *= decay;
    n[i] *= RowOf(i) == ColOf(i) ? 0 : -decay;
  });
  const Operand<T, kTokens> rounded_w = Rounded<T>(w), rounded_n = Rounded<T>(n);
  Engine::Times(d_queries, rounded_w, tiles.keys, /*adds=*/true);
  Engine::Times(d_keys, rounded_n, tiles.keys, /*adds=*/true);
  tiles.d_out.Write(rounded_w);
  tiles.d_values.Write(rounded_n);
  __syncthreads();
  Engine::template Await<0>(d_queries, d_keys);
  passed.Add(2, tiles.keys.Read(), d_keys);
  Engine::Times(d_keys, tiles.d_out.ReadTransposed(), tiles.queries, /*adds=*/true);
  Engine::Times(d_keys, tiles.d_values.ReadTransposed(), tiles.keys, /*adds=*/true);
  passed.Add(1, tiles.queries.Read(), d_queries);
  tiles.state.Write(Rounded<T>(d_queries));
  Engine::template Await<0>(d_keys);
  passed.Add(-1, tiles.keys.Read(), d_keys);
  tiles.d_state.Write(Rounded<T>(d_keys));

  for (int half = 0; half < 2; ++half) passed.of_half[half] -= left.of_half[half];
  passed.Store(tiles.passed);
  left.Store(tiles.left);
  written.Store(tiles.written);
  carried = WarpSum(carried);
  if (Lane() == 0) tiles.carried[threadIdx.x / kWarp] = carried;
  __syncthreads();
  tiles.state.template Store<kGroupThreads>(chunk.KeyGradient(args.d_queries));
  tiles.d_state.template Store<kGroupThreads>(chunk.KeyGradient(args.d_keys));
  if (threadIdx.x < kWarp) FindGateGradients(args, chunk, tiles);
}

}  // namespace mplan::gpu
