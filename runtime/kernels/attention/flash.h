// Our own flash attention (Dao et al., 2022), for what cuDNN's does not take. Each query sees one run of
// keys, which covers the causal mask, windows, documents and context parallelism alike. A block visits only
// the tiles that its rows see. Nothing is added atomically, so results repeat bit for bit.
#pragma once

#include "runtime/kernels/attention/kernels.h"
#include "runtime/kernels/cuda/tensor_cores.h"

namespace mplan::gpu {

// The keys that a query sees, or the queries that see a key. Both ends never fall from one row to the next.
struct alignas(8) Seen {
  int first;
  int end;
};

// The rows of one block.
struct alignas(16) Span {
  int sequence;
  int first_row;
  Seen by_any;
  Seen by_all;
};

// The queries or the keys.
struct FlashSide {
  int rows = 0;           // Of one sequence.
  Seen* seen = nullptr;   // For each row.
  Span* spans = nullptr;  // Those with the most work first, so that none is left to run alone at the end.
};

// What the backward pass needs of a query's softmax.
struct alignas(8) RowTerms {
  float log2_sum;
  float expected;  // The weights' gradient, averaged by the weights.
};

// The mask is the reference kernel's.
struct FlashDropout {
  float probability = 0;
  uint64_t key = 0;
  int64_t first_head = 0;
  const int64_t* global_positions = nullptr;
};

// With d_out it is the backward pass. Every row is aligned to 16 bytes.
struct FlashArgs {
  TensorCores tensor_cores;
  Type type;
  int batch;
  int heads;
  int kv_heads;
  int qk_size;
  int v_size;
  float scale;
  int window;
  // The queries are one or two pieces of this length, which start at these positions.
  int piece_length;
  int piece_starts[2];
  const int32_t* document_positions;
  FlashDropout dropout;
  FlashSide queries, keys;
  HeadRows q, k, v, out;
  float* stats;

  HeadRows d_out, d_q;
  // Each has `splits` heads for each key head, whose sum is its gradient.
  HeadRows d_k, d_v;
  int splits;
  RowTerms* row_terms;  // Laid out as the stats are.
};
void Launch(const FlashArgs& args, cudaStream_t stream);

// Its parts. The first fills one side's `seen` and `spans`, for blocks of so many rows.
void PlanBlocks(const FlashArgs& args, bool of_keys, int block_rows, cudaStream_t stream);
void FindRowTerms(const FlashArgs& args, cudaStream_t stream);
void RunFlashOnHopper(const FlashArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
