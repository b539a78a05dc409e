#include "runtime/comm/gpu_copy.h"

#include "runtime/kernels/cuda/check.h"
#include "runtime/kernels/cuda/hold.h"

namespace mplan {

void CopyOnGpu(void* to, const void* from, int64_t bytes, Stream stream) {
  gpu::Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
             "copy memory");
}

void FillAndHoldSms(const Fill& fill, double seconds, int sms, Stream stream) {
  gpu::Launch(
      gpu::HoldArgs{fill.to, fill.bytes, fill.from, fill.period, static_cast<uint64_t>(seconds * 1e9), sms},
      static_cast<cudaStream_t>(stream));
}

}  // namespace mplan
