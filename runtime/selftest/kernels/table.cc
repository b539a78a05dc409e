#include "runtime/selftest/kernels/table.h"

#include "runtime/kernels/cuda/handles.h"
#include "runtime/kernels/cuda/tensor_cores.h"
#include "runtime/kernels/linear/gemm.h"

namespace mplan {

bool CanRun(const KernelCheck& check) {
  switch (check.needs) {
    case KernelCheck::Needs::kFp8: return gpu::HasFp8();
    case KernelCheck::Needs::kHopper: return gpu::BestTensorCores() == gpu::TensorCores::kHopper;
    case KernelCheck::Needs::kHopperOrLater: return gpu::CurrentGpu().major >= 9;
    case KernelCheck::Needs::kNothing: break;
  }
  return true;
}

Checks KernelChecks() {
  Checks all;
#define MPLAN_ADD_CHECKS(Name) \
  for (KernelCheck& check : Name##Checks()) all.push_back(std::move(check));
  MPLAN_FOR_EACH_FAMILY(MPLAN_ADD_CHECKS)
#undef MPLAN_ADD_CHECKS
  return all;
}

}  // namespace mplan
