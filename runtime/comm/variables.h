// The environment that NVIDIA's libraries read. Changing it is safe only before any thread starts.
#pragma once

#include "schema/plan.pb.h"

namespace mplan {

// Megatron-LM needs CUDA_DEVICE_MAX_CONNECTIONS=1, so its users export that. It puts all streams into one
// queue, where a plan's collectives hold up the kernels that they should run beside.
void RestoreGpuQueues(bool speaks);

// `version` is as ncclGetVersion gives it.
void SetNcclVariables(const pb::Plan& plan, int rank, bool share_gpu, int version);

bool SpansNodes(const pb::Plan& plan);

}  // namespace mplan
