#include "runtime/kernels/cuda/launch.cuh"
#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/cuda/tensor_cores.h"

namespace mplan::gpu {
namespace {

// Tells which of the build's architectures the driver picks.
__global__ void ProbeKernel() {}

}  // namespace

TensorCores BestTensorCores() {
  if (kBuiltForHopper && GpuAttribute(cudaDevAttrComputeCapabilityMajor) == 9) return TensorCores::kHopper;
  cudaFuncAttributes code;
  Check(cudaFuncGetAttributes(&code, ProbeKernel), "load a kernel");
  return code.ptxVersion >= 80 ? TensorCores::kAmpere : TensorCores::kNone;
}

}  // namespace mplan::gpu
