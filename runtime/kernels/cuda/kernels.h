// Our own kernels. schema/ops.proto says what each computes. A Launch only enqueues work, and its
// result repeats bit for bit on one model of GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "runtime/kernels/portable.h"
#include "runtime/kernels/stamp.h"
#include "runtime/kernels/step_state.h"

namespace mplan::gpu {

enum class Type : uint8_t { kF32, kBf16, kF16 };

// Contiguous floating-point rows. An absent matrix has no data.
struct Matrix {
  void* data = nullptr;
  Type type = Type::kF32;
  int64_t rows = 0;
  int64_t cols = 0;

  MPLAN_PORTABLE explicit operator bool() const { return data != nullptr; }
  template <typename T>
  MPLAN_PORTABLE T* At(int64_t row, int64_t col) const {
    return static_cast<T*>(data) + row * cols + col;
  }
};

// Whether this build holds code that the current GPU can run.
bool HasKernelsForGpu();

// Whether it holds the kernels in hopper/.
#ifdef MPLAN_HOPPER_KERNELS
inline constexpr bool kBuiltForHopper = true;
#else
inline constexpr bool kBuiltForHopper = false;
#endif

// ---- Tokens ----

struct SplitBatchArgs {
  const int32_t* samples;
  const int64_t* sample_ids;
  int32_t* tokens;
  int32_t* labels;
  int32_t* positions;
  int64_t* token_ids;
  int64_t rows;
  int64_t seq_length;
  int member;
  int members;
};
void Launch(const SplitBatchArgs& args, cudaStream_t stream);

struct EmbedArgs {
  const int32_t* ids;
  Matrix table, addend, out;
  int64_t first_id;
};
void Launch(const EmbedArgs& args, cudaStream_t stream);

struct EmbedBackwardArgs {
  const int32_t* ids;
  Matrix d_out, d_table;
  std::byte* workspace;
  int64_t workspace_bytes;
  int64_t first_id;
  int64_t pad_token;  // Its rows of `d_out` are left out. -1: none.
  bool accumulate;
};
void Launch(const EmbedBackwardArgs& args, cudaStream_t stream);

// ---- Layers ----

struct AddArgs {
  Matrix x, bias, residual, out;
  const int64_t* token_ids;
  float dropout;
  uint64_t key;
};
void Launch(const AddArgs& args, cudaStream_t stream);

// The norms hold a row in one block's registers.
inline constexpr int64_t kMaxNormCols = 16384;

struct NormArgs {
  AddArgs add;  // Without an `out`, only its `x` counts.
  Matrix gain, shift, out;
  float* stats;
  bool centred;
  float epsilon;
};
void Launch(const NormArgs& args, cudaStream_t stream);

struct NormBackwardArgs {
  Matrix d_out, x, gain, addend, d_x;
  const float* stats;
  float* d_gain;
  float* d_shift;
  float* workspace;
  bool centred;
  bool accumulate;
};
void Launch(const NormBackwardArgs& args, cudaStream_t stream);

struct RopeTableArgs {
  Matrix out;
  const float* frequencies;
};
void Launch(const RopeTableArgs& args, cudaStream_t stream);

struct RopeArgs {
  Matrix x, table, out;
  const int32_t* positions;
  int heads;
  bool inverse;
  int head_size;  // The table's width, or more.
};
void Launch(const RopeArgs& args, cudaStream_t stream);

// Numbered as pb::Nonlinearity.
enum class Nonlinearity : uint8_t { kSwiglu, kGelu, kGeluTanh };

struct ActivationArgs {
  Matrix x, out;
  Nonlinearity function;
  const int32_t* used_rows;  // Null: all.
};
void Launch(const ActivationArgs& args, cudaStream_t stream);

struct ActivationBackwardArgs {
  Matrix x, d_out, d_x;
  Nonlinearity function;
  const int32_t* used_rows;
};
void Launch(const ActivationBackwardArgs& args, cudaStream_t stream);

// ---- Around cuDNN's attention ----

// Writes the seed and the offset of a dropout mask.
struct AttentionSeedArgs {
  const int64_t* token_ids;
  uint64_t key;
  int64_t head_run;
  uint64_t* out;
};
void Launch(const AttentionSeedArgs& args, cudaStream_t stream);

// In each sequence of `d_kv`, adds `early` to the first rows and zeroes those from `written` on.
struct MergeKeyGradientsArgs {
  Matrix d_kv, early;
  int64_t batch;
  int64_t written;
};
void Launch(const MergeKeyGradientsArgs& args, cudaStream_t stream);

// ---- The loss ----

struct Logits {
  Matrix values;
  const int32_t* labels;
  int64_t first_id;
  int real_cols;  // The rest is padding.
};

struct LogitStatsArgs {
  Logits logits;
  float* out;
};
void Launch(const LogitStatsArgs& args, cudaStream_t stream);

struct CrossEntropyArgs {
  Logits logits;
  const float* stats;
  int members;
  const StepState* state;
  int64_t seq_length;
  float* losses;
  Matrix d_logits;
  const float* ignored = nullptr;
};
void Launch(const CrossEntropyArgs& args, cudaStream_t stream);

// ---- Sums ----

// The second stage of a column sum: out = weight * the sum of the partial rows.
struct SumPartialsArgs {
  const float* partials;
  int64_t rows;
  int64_t cols;
  float* out;
  float weight;
  bool accumulate;
};
void Launch(const SumPartialsArgs& args, cudaStream_t stream);

struct ColumnSumArgs {
  Matrix x;
  float* out;
  float* workspace;
  float weight;
  bool accumulate;
  const int32_t* offsets = nullptr;  // With them, each group of rows has its own row of `out`.
  int groups = 1;
};
void Launch(const ColumnSumArgs& args, cudaStream_t stream);

struct SumSquaresArgs {
  const void* x;
  Type type;
  int64_t count;
  float* out;
  double* workspace;
  float weight;
  bool accumulate;
};
void Launch(const SumSquaresArgs& args, cudaStream_t stream);

// ---- Parameters ----

struct PrepareUpdateArgs {
  UpdateRule rule;
  const float* squares;
  StepState* state;
  const float* ignored = nullptr;
  int64_t seq_length = 0;
};
void Launch(const PrepareUpdateArgs& args, cudaStream_t stream);

// Each operand but the weights is fp32 or bf16.
struct AdamWArgs {
  Matrix gradients;
  const StepState* state;
  Matrix master;
  Matrix mean;
  Matrix variance;
  Matrix weights;
  int64_t count;
  double beta1;
  double beta2;
  float epsilon;
  float weight_decay;
  uint64_t seed;
};
void Launch(const AdamWArgs& args, cudaStream_t stream);

// Fills `count` elements with random values, as a Segment of a parameter describes them.
struct InitializeArgs {
  void* out;
  Type type;
  int64_t count;
  int64_t first;
  int64_t box_cols;
  int64_t corner;  // The box's first element in the parameter.
  int64_t parameter_cols;
  uint64_t key;
  float mean;
  float deviation;
  bool uniform;
};
void Launch(const InitializeArgs& args, cudaStream_t stream);

// ---- Bytes ----

struct ZeroArgs {
  void* out;
  int64_t bytes;
};
void Launch(const ZeroArgs& args, cudaStream_t stream);

// `word` is in pinned host memory.
struct PostArgs {
  uint64_t* word;
  uint64_t value;
};
void Launch(const PostArgs& args, cudaStream_t stream);

struct StampArgs {
  StampLog log;
  uint64_t label;
};
void Launch(const StampArgs& args, cudaStream_t stream);

// Widths and strides are in bytes.
struct CopyArgs {
  const std::byte* x;
  std::byte* out;
  int64_t rows;
  int64_t width;
  int64_t x_stride;
  int64_t out_stride;
  const uint32_t* sources = nullptr;
  int64_t tile_rows = 0;
  int64_t tile_width = 0;
  int64_t x_tiles_across = 0;
};
void Launch(const CopyArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
