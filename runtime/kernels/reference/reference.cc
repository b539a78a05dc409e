#include "runtime/kernels/reference/reference.h"

#include <ATen/ops/from_blob.h>

#include <array>

#include "runtime/kernels/reference/arena.h"
#include "schema/ops/traits.h"
#include "schema/visit.h"

namespace mplan {
namespace reference {
namespace {

at::Tensor TensorOf(View view, at::Device device) {
  static constexpr std::array<at::ScalarType, pb::DType_ARRAYSIZE> kTypes = {
      at::kByte, at::kFloat,         at::kBFloat16,    at::kHalf, at::kInt,
      at::kLong, at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kShort};
  return at::from_blob(view.data, {view.rows, view.cols}, {view.stride, 1},
                       at::device(device).dtype(kTypes.at(view.dtype)));
}

at::Tensor HostBytes(StepState& state) { return at::from_blob(&state, {sizeof state}, at::kByte); }

}  // namespace

Arena::Arena(const Binding& binding, std::optional<int> gpu)
    : binding_(binding),
      device_(gpu ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(*gpu)) : at::Device(at::kCPU)) {}

at::Tensor Arena::operator[](TensorId id) const { return TensorOf(binding_[id], device_); }

void Arena::Store(TensorId id, const at::Tensor& value) const {
  const at::Tensor target = (*this)[id];
  target.copy_(value.reshape(target.sizes()));
}

void Arena::Sum(TensorId id, const at::Tensor& value) const {
  Store(id, accumulate() ? Float(id) + value.reshape((*this)[id].sizes()) : value);
}

// They wrap around, which LibTorch's signed sums may not.
void Arena::AddChecksums(TensorId id, int first, std::span<const uint64_t> sums) const {
  const at::Tensor totals = (*this)[id].cpu();
  uint64_t* total = static_cast<uint64_t*>(totals.data_ptr()) + first;
  for (const uint64_t sum : sums) *total++ += sum;
  Store(id, totals);
}

StepState Arena::LoadState(TensorId id) const {
  StepState state;
  HostBytes(state).copy_((*this)[id].flatten().narrow(0, 0, sizeof state));
  return state;
}

void Arena::StoreState(TensorId id, StepState state) const {
  (*this)[id].flatten().narrow(0, 0, sizeof state).copy_(HostBytes(state));
}

}  // namespace reference

uint64_t ChecksumOf(View x) { return reference::ChecksumOf(reference::TensorOf(x, at::kCPU)); }

Kernel BindReference(const pb::Op& op, const Binding& binding, std::optional<int> gpu) {
  if (TraitsOf(op).execution != Execution::kKernel)
    throw Error("op `{}` is of a kind that has no kernel", op.name());
  const reference::Arena arena(binding, gpu);
  return VisitOp(op, [&arena](const auto& details) -> Kernel {
    return {.launch = [details, arena](Stream) { reference::Run(details, arena); }, .capturable = false};
  });
}

}  // namespace mplan
