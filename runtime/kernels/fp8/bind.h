// For the ops that read FP8, and those that a cast is fused into.
#pragma once

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/fp8/kernels.h"
#include "schema/casts.h"

namespace mplan::gpu {

inline Matrix CastInput(const BindContext& at, TensorId id) { return ToMatrix(at.Typed(id, pb::BF16)); }

// Of a cast that needs no squares.
Fp8Output CastOutput(const Binding& binding, const Cast& cast);
// The uncast value has these sides.
BlockOutput BlockOutputOf(const BindContext& at, const Cast& cast, int64_t rows, int64_t cols);

Fp8Matrix Fp8Input(const Binding& binding, TensorId id, TensorId scale);
RowGroups GroupsOf(const BindContext& at, TensorId offsets, TensorId tokens = kNoTensor);

// For our own FP8 GEMMs, which only Hopper has.
template <typename Args>
Kernel OnHopperAlone(const BindContext& at, [[maybe_unused]] const Args& args) {
  if constexpr (kBuiltForHopper) {
    if (at.tensor_cores() == TensorCores::kHopper) return Launcher(args);
  }
  throw NoKernel("blockwise and grouped FP8 GEMMs need a Hopper GPU, and a build for that");
}

}  // namespace mplan::gpu
