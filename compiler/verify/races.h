#pragma once

#include "compiler/verify/accesses.h"

namespace mplan {

// In each arena the three regions are apart, and so are the buffers that last the whole run.
void CheckRegions(const pb::Program& program);

// Within a block, no two accesses to the same bytes are unordered when one of them writes.
void CheckRaces(const ResolvedBlock& block);

}  // namespace mplan
