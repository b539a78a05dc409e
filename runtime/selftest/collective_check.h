#pragma once

#include <string>
#include <vector>

#include "runtime/comm/collectives.h"
#include "runtime/exec/progress.h"

namespace mplan {

// Runs each kind of collective, and a message, in each of the rank's groups: small and with about
// `most_elements`, in fp32 and bf16, on values whose sums are exact. Every rank calls it, and gets a line for
// each that gave it a wrong value.
std::vector<std::string> CheckCollectives(const Rank& rank, Device& device, Collectives& collectives,
                                          Progress& progress, int64_t most_elements);

}  // namespace mplan
