#include "runtime/kernels/delta/delta_rule.cuh"

namespace mplan::gpu {
namespace {

void RunBestDeltaRule(const DeltaNetArgs& args, cudaStream_t stream) {
  if constexpr (kBuiltForHopper) {
    if (args.tensor_cores == TensorCores::kHopper) return RunDeltaRuleOnHopper(args, stream);
  }
  RunDeltaRule<WarpEngine>(args, stream);
}

}  // namespace

void Launch(const DeltaNetArgs& args, cudaStream_t stream) {
  Mix(args, stream);
  RunBestDeltaRule(args, stream);
  if (!args.d_out) return;
  MixBackward(args, stream);
  SumWeightGradients(args, stream);
}

}  // namespace mplan::gpu
