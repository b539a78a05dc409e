#pragma once

#include "runtime/comm/collectives.h"

namespace mplan {

// Gathers the same bytes by copy engines and by NCCL's kernels, in the shared arena, and throws if they
// differ. All members of the group call it, before anything else uses the arena.
void CheckPeerMemory(const Rank& rank, pb::Axis axis, Device& device, Collectives& collectives);

}  // namespace mplan
