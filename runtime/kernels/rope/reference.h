#pragma once

#include "runtime/kernels/reference/arena.h"

namespace mplan::reference {

// The op's result for an fp32 `x` in the place of its own.
at::Tensor Turn(const pb::Rope& op, const at::Tensor& x, const Arena& arena);

}  // namespace mplan::reference
