// The three GEMMs of a linear layer that has its own matrix for each group of rows.
#pragma once

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/experts/row_groups.h"

namespace mplan::gpu {

enum class GroupedPass : uint8_t {
  kForward,         // inputs * transpose(matrix) + bias
  kInputGradient,   // outputs * matrix
  kWeightGradient,  // transpose(outputs) * inputs, in fp32
};

// `pass` says which matrix is written. The others are 16-bit, and every row starts at a
// multiple of 16 bytes.
struct GroupedGemmArgs {
  GroupedPass pass;
  Matrix inputs, outputs, matrices, bias;
  RowGroups groups;
  bool gathers_inputs = false;  // Whether the groups' tokens are those of `inputs`, or of `outputs`.
  bool accumulate = false;
  bool on_hopper = false;  // Otherwise it takes Ampere's kernels, which later GPUs run too.
};
void Launch(const GroupedGemmArgs& args, cudaStream_t stream);

void LaunchOnHopper(const GroupedGemmArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
