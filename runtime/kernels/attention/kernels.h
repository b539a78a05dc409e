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

// Each query's log-sum-exp, as [pieces, batch, heads, piece_length].
struct RowStats {
  float* data;
  int64_t batch;
  int64_t heads;
  int64_t queries;  // Of one sequence.
  int64_t piece_length;

  MPLAN_PORTABLE float& Of(int64_t row, int64_t head) const {
    const int64_t query = row % queries;
    const int64_t sequence = query / piece_length * batch + row / queries;
    return data[(sequence * heads + head) * piece_length + query % piece_length];
  }
};

inline constexpr int64_t kSinkPartials = 64;

// Follows an attention that knows of no sinks. Forward it takes their share from `out` and adds them to
// `stats`, after which the usual backward pass is right. With d_out it finds their gradient.
struct SinkArgs {
  Matrix sinks;
  int64_t first_head;
  Matrix out;
  RowStats stats;
  Matrix d_out;
  float* d_sinks;
  bool accumulate;
  float* partials;  // kSinkPartials rows like `sinks`.
};
void Launch(const SinkArgs& args, cudaStream_t stream);

// Follows an attention, for QK-clip. No score is above its row's log-sum-exp, so few rows are computed again.
struct LargestScoresArgs {
  Type type;
  HeadRows q, k;
  RowStats stats;
  int64_t keys;  // Of one sequence.
  int64_t kv_heads;
  int64_t size;
  float scale;
  int64_t window;
  int64_t early_start, late_start;  // Of a context rank's two pieces.
  const int32_t* document_positions;
  float limit;
  float* largest;  // Of this rank's heads.
};
void Launch(const LargestScoresArgs& args, cudaStream_t stream);

// Writes the seed and the offset of cuDNN's dropout mask.
struct AttentionSeedArgs {
  const int64_t* global_positions;
  uint64_t key;
  int64_t head_run;
  uint64_t* out;
};
void Launch(const AttentionSeedArgs& args, cudaStream_t stream);

// What cuDNN's FP8 attention multiplies by, and measures. It wants each of them aligned.
struct Fp8AttentionScales {
  struct alignas(16) Factor {
    float value;
  };
  Factor of_operands[3];
  Factor of_weights, to_weights, to_out;
  Factor weights_amax, out_amax;
};

// Rounds q, k and v to E4M3, each with the least power of two that fits it, and packs their rows.
struct RoundOperandsArgs {
  struct Operand {
    HeadRows x;
    int64_t cols;
    void* out;
  };
  Operand operands[3];
  int64_t rows;
  bool widens;  // To bf16 again.
  float* partials;
  Fp8AttentionScales* scales;
};
void Launch(const RoundOperandsArgs& args, cudaStream_t stream);

// From E4M3 with the scale of v, to bf16.
struct WidenResultArgs {
  const std::byte* x;
  const Fp8AttentionScales* scales;
  Matrix out;
};
void Launch(const WidenResultArgs& args, cudaStream_t stream);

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
