// The first values of parameters, and their updates.
#pragma once

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/step_state.h"
#include "runtime/kernels/update/clipped_rows.h"
#include "runtime/kernels/update/matrix_places.h"

namespace mplan::gpu {

struct PrepareUpdateArgs {
  UpdateRule rule;
  const float* squares;
  StepState* state;
  const float* ignored = nullptr;
  int64_t seq_length = 0;
};
void Launch(const PrepareUpdateArgs& args, cudaStream_t stream);

// With remainders, `values` are the bf16 weights, and the op has no others (split_master.h).
struct Master {
  Matrix values;
  int16_t* remainders = nullptr;
};

// Each operand but the weights is fp32 or bf16.
struct AdamWArgs {
  Matrix gradients;
  const StepState* state;
  Master master;
  Matrix exp_avg;
  Matrix exp_avg_sq;
  Matrix weights;
  int64_t count;
  double beta1;
  double beta2;
  float epsilon;
  float weight_decay;
  uint64_t seed;
  float lr_factor = 1;
  uint64_t* checksums = nullptr;
};
void Launch(const AdamWArgs& args, cudaStream_t stream);

// Here too.
struct MuonDirectionArgs {
  Matrix gradients;
  const StepState* state;
  Matrix momentum_buffer;
  Matrix out;
  double momentum;
  bool nesterov;
};
void Launch(const MuonDirectionArgs& args, cudaStream_t stream);

struct MuonUpdateArgs {
  Matrix gradients;
  const StepState* state;
  Matrix direction;
  Master master;
  Matrix momentum_buffer;
  Matrix weights;
  double momentum;
  float weight_decay;
  float lr_factor;
  uint64_t seed;
  uint64_t* checksums;
};
void Launch(const MuonUpdateArgs& args, cudaStream_t stream);

// Lays a batch of matrices out one after another, each divided by its norm.
struct GatherMatricesArgs {
  Matrix x;
  MatrixPlaces places;
  void* whole;
  float* partials;  // kMaxPartialSums for each matrix.
  float least_norm;
};
void Launch(const GatherMatricesArgs& args, cudaStream_t stream);

// Puts them back, times `scale`.
struct ScatterMatricesArgs {
  const void* whole;
  MatrixPlaces places;
  Matrix out;
  float scale;
};
void Launch(const ScatterMatricesArgs& args, cudaStream_t stream);

// With `direction`, the moments of `update` are absent.
struct MeasureUpdateArgs {
  AdamWArgs update;
  Matrix direction;
  float* sums;
  double* partials;
  int64_t start;  // Of the shard in its bucket.
  const uint64_t* ends;
  const uint32_t* rows;
  int runs;
  float weight;
  int64_t interval;
};
void Launch(const MeasureUpdateArgs& args, cudaStream_t stream);

struct ClipHeadsArgs {
  const float* largest_scores;
  const StepState* state;
  Master master;
  Matrix weights;
  uint64_t* checksums;
  ClippedRows rows;
};
void Launch(const ClipHeadsArgs& args, cudaStream_t stream);

struct SignUpdateArgs {
  const float* gradients;
  const StepState* state;
  float* weights;
  int64_t count;
  float rate;
  uint64_t* checksums;
};
void Launch(const SignUpdateArgs& args, cudaStream_t stream);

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
  bool remainders = false;  // What bf16 lacks of them, in place of `type`.
};
void Launch(const InitializeArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
