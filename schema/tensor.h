#pragma once

#include <cstdint>
#include <string_view>

#include "schema/plan.pb.h"

namespace mplan {

using TensorId = uint32_t;
inline constexpr TensorId kNoTensor = 0;

// Every buffer starts at a multiple of this, which satisfies cuBLASLt, cuDNN and NCCL.
inline constexpr int64_t kBufferAlignment = 256;

int64_t ElementBytes(pb::DType dtype);
std::string_view DTypeName(pb::DType dtype);

// As `train.precision` names it.
std::string_view PrecisionName(const pb::Plan& plan);

inline bool IsFp8(pb::DType dtype) { return dtype == pb::E4M3 || dtype == pb::E5M2; }

inline bool IsGated(pb::Nonlinearity function) { return function != pb::GELU && function != pb::GELU_TANH; }

inline int64_t Elements(const pb::Tensor& tensor) {
  return static_cast<int64_t>(tensor.rows() * tensor.cols());
}

// From the first byte to just past the last, gaps between rows included.
int64_t SpanBytes(const pb::Tensor& tensor);

inline uint64_t SlotBytes(const pb::Program& program, pb::Buffer::Space space) {
  return space == pb::Buffer::HOST ? program.host_slot_bytes() : program.slot_bytes();
}

bool IsOnHost(const pb::Program& program, TensorId id);

// A copy engine runs these, beside the kernels.
inline bool CrossesToOrFromHost(const pb::Program& program, const pb::Op& op) {
  return op.has_copy() && IsOnHost(program, op.copy().x()) != IsOnHost(program, op.copy().out());
}

// Where the tensor starts in the arena, for the member at `coordinate` on its shift axis.
int64_t ArenaOffset(const pb::Program& program, const pb::Tensor& tensor, int slot, int coordinate);

}  // namespace mplan
