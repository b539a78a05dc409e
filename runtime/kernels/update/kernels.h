// The first values of parameters, and their updates.
#pragma once

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/step_state.h"

namespace mplan::gpu {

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
  Matrix exp_avg;
  Matrix exp_avg_sq;
  Matrix weights;
  int64_t count;
  double beta1;
  double beta2;
  float epsilon;
  float weight_decay;
  uint64_t seed;
};
void Launch(const AdamWArgs& args, cudaStream_t stream);

struct SignUpdateArgs {
  const float* gradients;
  const StepState* state;
  float* weights;
  int64_t count;
  float rate;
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
};
void Launch(const InitializeArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
