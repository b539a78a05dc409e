#include "runtime/kernels/attention/flash_sizes.cuh"
#include "runtime/kernels/cuda/sm90/group_engine.cuh"

namespace mplan::gpu {
namespace {

struct HopperSizes {
  using Engine = GroupEngine;

  // Where several small blocks fit an SM, one's softmax and start hide behind the others' products. Wider
  // heads take the widest steps that shared memory and the registers hold.
  static constexpr FlashSteps Steps(int qk_size) {
    if (qk_size <= 128) return {1, 64, 64, 64};
    return qk_size <= 192 ? FlashSteps{2, 128, 64, 64} : FlashSteps{2, 64, 32, 32};
  }
};

}  // namespace

void RunFlashOnHopper(const FlashArgs& args, cudaStream_t stream) { RunFlash<HopperSizes>(args, stream); }

}  // namespace mplan::gpu
