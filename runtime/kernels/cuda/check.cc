#include "runtime/kernels/cuda/check.h"

#include "runtime/kernels/device_error.h"

namespace mplan::gpu {

void Check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next library to look would report it as its own.
  throw DeviceError("CUDA failed to {}: {} ({})", action, cudaGetErrorString(status),
                    cudaGetErrorName(status));
}

}  // namespace mplan::gpu
