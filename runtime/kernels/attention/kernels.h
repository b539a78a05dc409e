// The small kernels around attention.
#pragma once

#include "runtime/kernels/cuda/matrix.h"

namespace mplan::gpu {

// One row a token, with its heads side by side.
struct HeadRows {
  void* data = nullptr;
  int64_t stride = 0;
};

// Head h of `out` is the sum of the heads of `x` from h * terms on, which lie `pitch` apart.
struct SumHeadsArgs {
  Type type;
  HeadRows x, out;
  int64_t rows;
  int64_t heads;
  int64_t size;
  int64_t terms;
  int64_t pitch;
};
void Launch(const SumHeadsArgs& args, cudaStream_t stream);

struct ShareKeyArgs {
  Matrix x, shared, out;
  int64_t own_size;
};
void Launch(const ShareKeyArgs& args, cudaStream_t stream);

inline constexpr int64_t kSinkPartials = 64;

// Follows an attention that knows of no sinks. Forward it takes their share from `out` and adds them to
// `stats`, after which the usual backward pass is right. With d_out it finds their gradient.
struct SinkArgs {
  Matrix sinks;
  int64_t first_head;
  int64_t heads;
  int64_t batch;
  int64_t piece_length;  // The stats are [pieces, batch, heads, piece_length].
  Matrix out;
  float* stats;
  Matrix d_out;
  float* d_sinks;
  bool accumulate;
  float* partials;  // kSinkPartials rows like `sinks`.
};
void Launch(const SinkArgs& args, cudaStream_t stream);

// Writes the seed and the offset of cuDNN's dropout mask.
struct AttentionSeedArgs {
  const int64_t* global_positions;
  uint64_t key;
  int64_t head_run;
  uint64_t* out;
};
void Launch(const AttentionSeedArgs& args, cudaStream_t stream);

// Some neighbouring tokens of each sequence.
struct TokenRun {
  int64_t first = 0;
  int64_t count = 0;

  MPLAN_PORTABLE bool Holds(int64_t token) const { return token >= first && token < first + count; }
};

// Completes the gradient of the keys or of the values, which holds only the `late_keys` of each sequence. It
// adds `early`, which has a row for each of the `early_keys`, and zeroes the rows that are in neither run.
struct MergeKeyGradientsArgs {
  void* gradient;
  int64_t stride;
  int64_t batch;
  int64_t keys;
  Matrix early;
  TokenRun early_keys, late_keys;
};
void Launch(const MergeKeyGradientsArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
