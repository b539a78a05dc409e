// Gated DeltaNet, a chunk of tokens at a time (Yang, Kautz and Hatamizadeh, 2025). With a chunk's Q, K and V,
// and the state S before it, a head computes
//   U = T (V - from_state K S)          the corrections that the tokens write,
//   out = from_state Q S + P U,
//   S' = from_state[last] S + K^T to_state U.
// Here P = (Q K^T) * D, T = (I + beta (K K^T) * D below the diagonal)^-1 beta, and D[t, s] is what is left at
// token t of what token s wrote. Neither T nor P needs S, so all chunks find them at once, and only these
// three lines run in order. A document's first token leaves nothing of the tokens before it.
#pragma once

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/cuda/tensor_cores.h"
#include "schema/kernel_limits.h"

namespace mplan::gpu {

// One head's gates in one chunk.
struct alignas(16) ChunkDecays {
  float log2_left[kDeltaNetChunk];  // D[t, s] = 2^(log2_left[t] - log2_left[s]), where start[t] <= s <= t.
  int start[kDeltaNetChunk];        // Of the token's document. Negative if that is before the chunk.
  float beta[kDeltaNetChunk];
  float from_state[kDeltaNetChunk];  // What is left at the token of the state before the chunk.
  float to_state[kDeltaNetChunk];    // What is left of the token after the chunk.
};
static_assert(sizeof(ChunkDecays) == kDeltaNetDecayBytes);

// With d_out it is the backward pass, which first repeats most of the forward pass.
struct DeltaNetArgs {
  TensorCores tensor_cores;
  int batch;
  int length;
  int key_heads;
  int value_heads;
  int key_size;
  int value_size;
  // The weights are of so many members' heads.
  int members;
  int member;
  Matrix x, gates, filters, a_log, dt_bias;
  const int32_t* document_positions;
  Matrix out;

  Matrix d_out, d_x, d_gates;
  float* d_filters;
  float* d_a_log;
  float* d_dt_bias;
  bool accumulate;

  // In the workspace, with one row a token:
  Matrix mixed;  // Q, K and V, laid out as x is.
  Matrix corrections;
  Matrix d_queries, d_keys, d_values;  // Each has all the value heads.
  // For each chunk and value head:
  ChunkDecays* decays;
  void* solves;    // T
  void* scores;    // P
  void* states;    // S, transposed
  void* d_states;  // The gradient of S', transposed.
  // With one row a chunk:
  float* partial_d_filters;
  float* partial_d_a_log;
  float* partial_d_dt_bias;

  MPLAN_PORTABLE int ChunksInSequence() const { return (length + kDeltaNetChunk - 1) / kDeltaNetChunk; }
  MPLAN_PORTABLE int Chunks() const { return batch * ChunksInSequence(); }

  // How many tokens before this one are in its document.
  MPLAN_PORTABLE int Earlier(int64_t sequence, int position) const {
    const int stated =
        document_positions != nullptr ? document_positions[sequence * length + position] : position;
    return stated < position ? stated : position;
  }
};
void Launch(const DeltaNetArgs& args, cudaStream_t stream);

// Its parts. Mixing is the convolution, SiLU and the norms.
void Mix(const DeltaNetArgs& args, cudaStream_t stream);
void MixBackward(const DeltaNetArgs& args, cudaStream_t stream);
void SumWeightGradients(const DeltaNetArgs& args, cudaStream_t stream);
void RunDeltaRuleOnHopper(const DeltaNetArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
