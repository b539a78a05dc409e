// The router: top-k, the sort by expert, and the weights of the choices.
#pragma once

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/step_state.h"
#include "schema/kernel_limits.h"

namespace mplan::gpu {

// This rank's tokens, and the choices of the whole micro-batch.
struct Choices {
  const int64_t* global_positions;
  int32_t* experts;  // [batch_tokens, top_k]
  int tokens;
  int batch_tokens;
  int seq_length;
  int top_k;
};

struct TopKArgs {
  Matrix logits, bias;
  Choices choices;
  const float* balancing_bias;
  int groups;
  int top_groups;
};
void Launch(const TopKArgs& args, cudaStream_t stream);

struct ExcessLoadArgs {
  Choices choices;
  int experts;
  float* out;
  bool accumulate;
};
void Launch(const ExcessLoadArgs& args, cudaStream_t stream);

struct SortByExpertArgs {
  Choices choices;
  int experts;
  int capacity;
  int32_t* rows;
  int32_t* offsets;
  int32_t* tokens_per_expert;
  float* load;
  int32_t* workspace;
  bool accumulate;
};
void Launch(const SortByExpertArgs& args, cudaStream_t stream);

struct Routing {
  Matrix logits, bias;
  Choices choices;
  const int32_t* tokens_per_expert;
  bool softmax_first;
  bool sigmoid;
  float scale;
};

struct GateArgs {
  Routing routing;
  float* weights;
  float* losses;
};
void Launch(const GateArgs& args, cudaStream_t stream);

struct GateBackwardArgs {
  Routing routing;
  const float* d_weights;
  const StepState* state;
  Matrix d_logits;
  float balance_weight;
  float z_weight;
};
void Launch(const GateBackwardArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
