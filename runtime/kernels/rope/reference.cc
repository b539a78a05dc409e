#include "runtime/kernels/rope/reference.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "runtime/kernels/fp8/reference.h"

namespace mplan::reference {

void Run(const pb::RopeTable& op, const Arena& arena) {
  const at::Tensor frequencies = at::tensor(at::ArrayRef(op.frequencies().data(), op.frequencies().size()));
  const at::Tensor angles = at::arange(arena[op.out()].size(0), at::kFloat).outer(frequencies);
  arena.Store(op.out(), at::cat({angles.cos(), angles.sin()}, 1) * (op.has_amplitude() ? op.amplitude() : 1));
}

at::Tensor Turn(const pb::Rope& op, const at::Tensor& x, const Arena& arena) {
  const at::Tensor table = arena[op.table()].index_select(0, arena.Indices(op.positions())).unsqueeze(1);
  const int64_t half = table.size(2) / 2;
  const at::Tensor cos = table.narrow(2, 0, half);
  const at::Tensor sin = table.narrow(2, half, half) * (op.inverse() ? -1 : 1);

  at::Tensor out = x.clone();
  const int64_t head_size = op.head_size();
  const at::Tensor heads = out.narrow(1, 0, head_size * op.heads()).unflatten(1, {op.heads(), head_size});
  const at::Tensor pairs = heads.narrow(2, 0, 2 * half).unflatten(2, {2, half});
  const at::Tensor first = pairs.select(2, 0);
  const at::Tensor second = pairs.select(2, 1);
  pairs.copy_(at::stack({first * cos - second * sin, second * cos + first * sin}, 2));
  return out;
}

void Run(const pb::Rope& op, const Arena& arena) {
  const at::Tensor out = Turn(op, arena.Float(op.x()), arena);
  if (op.scale() != kNoTensor) return StoreCast(CastOf(op), out, arena);
  arena.Store(op.out(), out);
}

}  // namespace mplan::reference
