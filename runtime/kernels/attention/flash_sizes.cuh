// Picks flash attention's kernels for a problem's heads.
#pragma once

#include "runtime/kernels/attention/flash_backward.cuh"
#include "runtime/kernels/attention/flash_forward.cuh"

namespace mplan::gpu {

// How many groups of warps a block has, and how many columns a step takes in each of the kernels.
struct FlashSteps {
  int groups;
  int forward;
  int of_queries;
  int of_keys;
};

// `Sizes` has an Engine, and Steps(qk_size).
template <typename Sizes>
void RunFlash(const FlashArgs& args, cudaStream_t stream) {
  const auto run_if_fits = [&]<int kQk, int kV>() {
    if (args.qk_size > kQk || args.v_size > kV) return false;
    WithHalfType(args.type, [&]<typename T>() {
      using Engine = typename Sizes::Engine;
      constexpr FlashSteps kSteps = Sizes::Steps(kQk);
      if (args.d_out.data == nullptr)
        return RunFlashForward<FlashTiling<Engine, T, kQk, kV, kSteps.groups, kSteps.forward>>(args, stream);
      RunFlashBackward<FlashTiling<Engine, T, kQk, kV, kSteps.groups, kSteps.of_queries>,
                       FlashTiling<Engine, T, kQk, kV, kSteps.groups, kSteps.of_keys>>(args, stream);
    });
    return true;
  };
  if (run_if_fits.template operator()<64, 64>() || run_if_fits.template operator()<128, 128>()) return;
  if (!run_if_fits.template operator()<192, 128>()) run_if_fits.template operator()<256, 256>();
}

}  // namespace mplan::gpu
