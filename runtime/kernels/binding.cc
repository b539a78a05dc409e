#include "runtime/kernels/binding.h"

namespace mplan {

View Binding::operator[](TensorId id) const {
  if (id == kNoTensor) return {};
  const pb::Tensor& tensor = rank.program().tensors(static_cast<int>(id));
  return {.data = (IsOnHost(rank.program(), id) ? host_arena : arena) +
                  ArenaOffset(rank.program(), tensor, slot, rank.Coordinate(tensor.shift_axis())),
          .dtype = tensor.dtype(),
          .rows = static_cast<int64_t>(tensor.rows()),
          .cols = static_cast<int64_t>(tensor.cols()),
          .stride = static_cast<int64_t>(tensor.stride())};
}

}  // namespace mplan
