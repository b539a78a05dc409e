// Finds each chunk's decays, T and P.
#pragma once

#include "runtime/kernels/delta/chunk_head.cuh"

namespace mplan::gpu {

template <typename T>
struct SolveTiles {
  union {
    KeyTile<T> queries;
    float overlaps[kTokens][kTokens];  // Transposed: I + these is the matrix to invert.
  };
  union {
    KeyTile<T> keys;
    SquareTile<T> results[2];
  };
  ChunkDecays decays;
};

// By one warp. The tokens past a sequence's end write nothing.
template <typename T>
__device__ void FindDecays(const ChunkHead<T>& chunk, ChunkDecays& decays) {
  float log2_decay[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * Lane() + i;
    decays.start[token] = token;
    decays.beta[token] = 0;
    if (!chunk.Holds(token)) continue;
    const Gate gate = chunk.GateOf(token);
    const int earlier = chunk.Earlier(token);
    decays.start[token] = token - earlier;
    decays.beta[token] = 1 / (1 + expf(-gate.b));
    if (earlier > 0) log2_decay[i] = gate.LogDecay() * kLog2E;
  }
  float left = SumBeforeLane(log2_decay[0] + log2_decay[1]);
#pragma unroll
  for (int i = 0; i < 2; ++i) decays.log2_left[2 * Lane() + i] = left += log2_decay[i];
  __syncwarp();
  for (int token = Lane(); token < kTokens; token += kWarp) {
    const float own = decays.log2_left[token];
    decays.from_state[token] = decays.start[token] < 0 ? ptx::Exp2(own) : 0;
    decays.to_state[token] =
        token >= decays.start[kTokens - 1] ? ptx::Exp2(decays.log2_left[kTokens - 1] - own) : 0;
  }
}

// A thread finds one column of T by forward substitution, in fp32.
template <typename T>
__device__ void Substitute(const SolveTiles<T>& tiles, SquareTile<T>& solve) {
  const int col = static_cast<int>(threadIdx.x);
  float column[kTokens];
#pragma unroll
  for (int row = 0; row < kTokens; ++row) column[row] = row == col ? tiles.decays.beta[col] : 0;
#pragma unroll
  for (int done = 0; done < kTokens; ++done) {
    *solve.At(done, col) = static_cast<T>(column[done]);
#pragma unroll
    for (int first = (done + 1) / 4 * 4; first < kTokens; first += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&tiles.overlaps[done][first]);
      const float overlaps[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i > done) column[first + i] -= overlaps[i] * column[done];
      }
    }
  }
}

template <typename Engine, typename T>
__global__ void __launch_bounds__(kGroupThreads) SolveKernel(const __grid_constant__ DeltaNetArgs args) {
  auto& tiles = SharedAs<SolveTiles<T>>();
  AwaitEarlierKernels();
  const ChunkHead<T> chunk(args);
  tiles.queries.template StartLoad<kGroupThreads>(chunk.Queries());
  tiles.keys.template StartLoad<kGroupThreads>(chunk.Keys());
  if (threadIdx.x < kWarp) FindDecays(chunk, tiles.decays);
  AwaitTiles<Engine>();
  Sums<kTokens> scores;
  Sums<kTokens> overlaps;
  Engine::Dot(scores, tiles.queries, tiles.keys, /*adds=*/false);
  Engine::Dot(overlaps, tiles.keys, tiles.keys, /*adds=*/false);
  if (threadIdx.x < sizeof(ChunkDecays) / sizeof(uint4))
    reinterpret_cast<uint4*>(args.decays + chunk.index())[threadIdx.x] =
        reinterpret_cast<uint4*>(&tiles.decays)[threadIdx.x];
  Engine::template Await<0>(scores, overlaps);
  __syncthreads();

  scores.Each([&](float& score, int i) {
    const float decay = DecayAt(tiles.decays, i);
    score *= decay;
    overlaps[i] *= decay * tiles.decays.beta[RowOf(i)];
  });
  overlaps.Each([&](float overlap, int i) { tiles.overlaps[ColOf(i)][RowOf(i)] = overlap; });
  tiles.results[0].Write(Rounded<T>(scores));
  __syncthreads();
  if (threadIdx.x < kTokens) Substitute(tiles, tiles.results[1]);
  __syncthreads();
  tiles.results[0].template Store<kGroupThreads>(chunk.Square(args.scores));
  tiles.results[1].template Store<kGroupThreads>(chunk.Square(args.solves));
}

}  // namespace mplan::gpu
