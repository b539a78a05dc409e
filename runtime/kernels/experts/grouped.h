// The three GEMMs of a linear layer that has its own matrix for each group of rows.
#pragma once

#include "runtime/kernels/cuda/matrix.h"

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
  const int32_t* offsets;
  int groups;
  bool accumulate;
  std::byte* workspace;  // For Hopper's kernels. Null picks Ampere's, which later GPUs run too.
};
void Launch(const GroupedGemmArgs& args, cudaStream_t stream);

// A Hopper workspace holds CUTLASS's tensor maps, a table of the groups and a row of zeros.
inline constexpr int64_t kTensorMapBytes = 256 << 10;
inline constexpr int64_t kTableBytesPerGroup = 128;

constexpr int64_t HopperWorkspaceBytes(int64_t groups, int64_t widest_row) {
  return kTensorMapBytes + kTableBytesPerGroup * groups + 2 * widest_row;
}

// Each instance takes long to compile, and has a file of its own in sm90/.
template <GroupedPass kPass, Type kType>
void LaunchOnHopper(const GroupedGemmArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
