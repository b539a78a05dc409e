// Offers our own kernel for a product with SwiGLU, where this GPU and these operands allow it.
#pragma once

#include <functional>

#include "runtime/kernels/cuda/operands.h"

namespace mplan::gpu {

// Raise it when the kernels' speed changes, so that users' cached contests are held again.
inline constexpr int kOwnProductsRevision = 1;

struct OwnProduct {
  std::function<void(cudaStream_t)> launch;  // Empty if there is none.
  bool fills_gpu = false;                    // Its tiles leave few multiprocessors idle.
};

class OwnProducts : public OperandFinder {
 public:
  using OperandFinder::OperandFinder;

  OwnProduct For(const pb::SwigluGemm& op) const;
  OwnProduct For(const pb::SwigluGemmBackward& op) const;

 private:
  bool Takes(pb::DType type, std::initializer_list<TensorId> operands) const;
};

}  // namespace mplan::gpu
