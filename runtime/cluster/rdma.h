// NCCL takes the first network that starts, and TCP always does. This catches that where it is a mistake.
#pragma once

#include <filesystem>

#include "runtime/comm/nccl.h"

namespace mplan {

// Throws, with the fix, if a group between nodes has TCP unasked on a machine with a live RDMA card.
// `root` is the folder that holds sys/ and dev/.
void RefuseNeedlessTcp(pb::Axis axis, const pb::NcclSettings& settings, const NetworkChoice& network,
                       const std::filesystem::path& root);

}  // namespace mplan
