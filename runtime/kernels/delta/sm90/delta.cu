#include "runtime/kernels/cuda/sm90/group_engine.cuh"
#include "runtime/kernels/delta/delta_rule.cuh"

namespace mplan::gpu {

void RunDeltaRuleOnHopper(const DeltaNetArgs& args, cudaStream_t stream) {
  RunDeltaRule<GroupEngine>(args, stream);
}

}  // namespace mplan::gpu
