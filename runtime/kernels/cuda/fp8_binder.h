#pragma once

#include "runtime/kernels/cuda/fp8.h"
#include "runtime/kernels/cuda/operands.h"

namespace mplan::gpu {

// Binds the ops that write FP8. Each throws NoFastKernel for operands that fp8.h rules out.
class Fp8Binder : OperandFinder {
 public:
  using OperandFinder::OperandFinder;

  Kernel Bind(const pb::Quantize& op) const;
  Kernel Bind(const pb::Transpose& op) const;
  Kernel Bind(const pb::Activation& op) const;
  Kernel Bind(const pb::ActivationBackward& op) const;
  Kernel Bind(const pb::Norm& op, const NormArgs& norm) const;
  Kernel Bind(const pb::Rope& op, const RopeArgs& rope) const;
  Kernel Bind(const pb::UpdateScales& op) const;

 private:
  Matrix Input(TensorId id) const;
  Fp8Output Result(TensorId out, TensorId transposed, TensorId unit, TensorId maximum) const;
};

}  // namespace mplan::gpu
