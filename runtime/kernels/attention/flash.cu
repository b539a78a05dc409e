#include "runtime/kernels/attention/flash_sizes.cuh"

namespace mplan::gpu {
namespace {

struct AmpereSizes {
  using Engine = WarpEngine;

  // The widest that shared memory and the registers hold.
  static constexpr FlashSteps Steps(int qk_size) {
    if (qk_size <= 64) return {1, 64, 64, 64};
    if (qk_size <= 128) return {1, 64, 64, 32};
    return qk_size <= 192 ? FlashSteps{1, 32, 32, 32} : FlashSteps{1, 32, 16, 16};
  }
};

}  // namespace

void Launch(const FlashArgs& args, cudaStream_t stream) {
  if constexpr (kBuiltForHopper) {
    if (args.tensor_cores == TensorCores::kHopper) return RunFlashOnHopper(args, stream);
  }
  RunFlash<AmpereSizes>(args, stream);
}

}  // namespace mplan::gpu
