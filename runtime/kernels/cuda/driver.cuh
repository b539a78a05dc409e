#pragma once

#include <cuda.h>

#include "runtime/kernels/cuda/check.h"

namespace mplan::gpu {

// Found through the runtime, since a machine without a driver must still load the program.
template <typename Function>
Function DriverFunction(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* function = nullptr;
  Check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault),
        "find a function of the driver");
  return reinterpret_cast<Function>(function);
}

__device__ inline uint64_t Nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace mplan::gpu
