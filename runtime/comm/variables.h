// The environment that NVIDIA's libraries read. Changing it is safe only before any thread starts.
#pragma once

#include "schema/plan.pb.h"

namespace mplan {

// Where streams share a hardware queue, a collective holds up the kernels that it should run beside. A plan
// can have more streams than CUDA's usual 8 queues, and users of Megatron-LM export
// CUDA_DEVICE_MAX_CONNECTIONS=1.
void RestoreGpuQueues(bool speaks);

// `version` is as ncclGetVersion gives it.
void SetNcclVariables(const pb::Plan& plan, int rank, bool share_gpu, int version);

bool SpansNodes(const pb::Plan& plan);

}  // namespace mplan
