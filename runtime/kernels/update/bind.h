// The master weights of an update's op.
#pragma once

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/update/kernels.h"

namespace mplan::gpu {

Master MasterOf(const auto& op, const BindContext& at) {
  const View master = at[op.master()];
  if (master.dtype != pb::I16) return {ToMatrix(master)};
  return {ToMatrix(at.Typed(op.weights(), pb::BF16)), master.As<int16_t>()};
}

Matrix RoundedCopyOf(const auto& op, const BindContext& at) {
  return at[op.master()].dtype == pb::I16 ? Matrix{} : at.Rows(op.weights());
}

}  // namespace mplan::gpu
