// How a stream tells the host where it is, and when it got there.
#include "runtime/kernels/cuda/driver.cuh"
#include "runtime/kernels/cuda/launch.cuh"
#include "runtime/kernels/cuda/marks.h"

namespace mplan::gpu {
namespace {

__global__ void PostKernel(PostArgs args) {
  AwaitEarlierKernels();
  *static_cast<volatile uint64_t*>(args.word) = args.value;
}

__global__ void StampKernel(StampArgs args) {
  AwaitEarlierKernels();
  const uint64_t now = Nanoseconds();
  const uint32_t index = atomicAdd(args.log.count, 1);
  if (index < args.log.capacity) args.log.stamps[index] = {now, args.label};
}

__global__ void PauseKernel() {
  constexpr uint64_t kNanoseconds = 8000;
  for (const uint64_t start = Nanoseconds(); Nanoseconds() - start < kNanoseconds;) __nanosleep(200);
}

}  // namespace

// Not through Run: neither it nor the kernel after it may start early.
void Pause(cudaStream_t stream) {
  PauseKernel<<<1, 1, 0, stream>>>();
  Check(cudaGetLastError(), "launch a kernel");
}

bool HasKernelsForGpu() {
  cudaFuncAttributes code;
  const cudaError_t status = cudaFuncGetAttributes(&code, PostKernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return false;
  }
  Check(status, "load a kernel");
  return true;
}

void Launch(const StampArgs& args, cudaStream_t stream) {
  Run(StampKernel, {dim3(1), dim3(1)}, stream, args);
}

void Launch(const PostArgs& args, cudaStream_t stream) { Run(PostKernel, {dim3(1), dim3(1)}, stream, args); }

}  // namespace mplan::gpu
