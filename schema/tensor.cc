#include "schema/tensor.h"

#include <array>

#include "schema/state.h"

namespace mplan {
namespace {

struct DTypeFacts {
  std::string_view name;
  int64_t bytes;
};

constexpr std::array<DTypeFacts, pb::DType_ARRAYSIZE> kDTypes = {{{"u8", 1},
                                                                  {"fp32", 4},
                                                                  {"bf16", 2},
                                                                  {"fp16", 2},
                                                                  {"i32", 4},
                                                                  {"i64", 8},
                                                                  {"e4m3", 1},
                                                                  {"e5m2", 1},
                                                                  {"i16", 2}}};

}  // namespace

int64_t ElementBytes(pb::DType dtype) { return kDTypes.at(dtype).bytes; }

std::string_view DTypeName(pb::DType dtype) { return kDTypes.at(dtype).name; }

std::string_view PrecisionName(const pb::Plan& plan) {
  return plan.training().fp8() ? "fp8" : DTypeName(plan.training().dtype());
}

int64_t SpanBytes(const pb::Tensor& tensor) {
  if (Elements(tensor) == 0) return 0;
  return static_cast<int64_t>((tensor.rows() - 1) * tensor.stride() + tensor.cols()) *
         ElementBytes(tensor.dtype());
}

bool IsOnHost(const pb::Program& program, TensorId id) {
  return program.buffers(static_cast<int>(program.tensors(static_cast<int>(id)).buffer())).space() ==
         pb::Buffer::HOST;
}

int64_t ArenaOffset(const pb::Program& program, const pb::Tensor& tensor, int slot, int coordinate) {
  const pb::Buffer& buffer = program.buffers(static_cast<int>(tensor.buffer()));
  const uint64_t slot_start =
      buffer.lifetime() == pb::Buffer::SLOT ? slot * SlotBytes(program, buffer.space()) : 0;
  return static_cast<int64_t>(buffer.offset() + slot_start + tensor.offset() +
                              coordinate * tensor.shift_bytes());
}

}  // namespace mplan
