// The cross-entropy of a vocabulary that may be padded, and shared between ranks.
#pragma once

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/step_state.h"

namespace mplan::gpu {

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
  const float* ignored;
  float weight;
  float* z_losses;
  float z_weight;
};
void Launch(const CrossEntropyArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
