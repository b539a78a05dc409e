#include "runtime/kernels/cuda/fallback.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <memory>

#include "runtime/kernels/reference/reference.h"

// Its header needs those of cuSPARSE and cuSOLVER, which the build does without.
namespace at::cuda {
void clearCublasWorkspaces();  // NOLINT(readability-identifier-naming)
}

namespace mplan::gpu {
namespace {

// LibTorch keeps what a fallback has allocated, and the next phase's arena needs that room.
struct CacheReleaser {
  ~CacheReleaser() {
    try {
      at::cuda::clearCublasWorkspaces();
      c10::cuda::CUDACachingAllocator::emptyCache();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): whoever uses the GPU next reports it.
    }
  }
};

}  // namespace

Kernel BindFallback(const pb::Op& op, const Binding& binding, int ordinal, std::string reason) {
  auto launch = [reference = BindReference(op, binding, ordinal).launch, ordinal,
                 releaser = std::make_shared<CacheReleaser>()](Stream stream) {
    const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromExternal(
        static_cast<cudaStream_t>(stream), static_cast<c10::DeviceIndex>(ordinal)));
    reference(stream);
  };
  return {.launch = std::move(launch), .capturable = false, .fallback = std::move(reason)};
}

}  // namespace mplan::gpu
