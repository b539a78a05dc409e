#pragma once

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/experts/grouped.h"

namespace mplan::gpu {

// It takes Hopper's kernel if this GPU has that.
Kernel GroupedKernel(const BindContext& at, GroupedGemmArgs args);

// Sums each group's rows of `d_out`.
Kernel BiasGradientKernel(const Matrix& d_out, const RowGroups& groups, float* d_bias, float* workspace,
                          bool accumulate);

}  // namespace mplan::gpu
