// Offers our own kernel for a GEMM, where this GPU and these operands allow it.
#pragma once

#include <functional>

#include "runtime/kernels/cuda/bind_context.h"

namespace mplan::gpu {

// Raise it when the kernels' speed changes, so that users' cached contests are held again.
inline constexpr int kCustomGemmsRevision = 2;

struct CustomGemm {
  std::function<void(cudaStream_t)> launch;  // Empty if there is none.
  bool fills_gpu = false;                    // Its tiles leave few multiprocessors idle.
};

CustomGemm CustomGemmFor(const pb::Gemm& op, const Binding& binding);
CustomGemm CustomGemmFor(const pb::SwigluGemm& op, const Binding& binding);
CustomGemm CustomGemmFor(const pb::SwigluGemmBackward& op, const Binding& binding);

}  // namespace mplan::gpu
