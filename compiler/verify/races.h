#pragma once

#include "compiler/verify/accesses.h"

namespace mplan {

// The three regions of the device's arena are apart, and so are the buffers that last the whole run, on the
// device and on the host.
void CheckRegions(const pb::Program& program);

// Within a block, no two accesses to the same bytes are unordered when one of them writes.
void CheckRaces(const ResolvedBlock& block);

}  // namespace mplan
