#pragma once

#include <string>
#include <vector>

#include "runtime/selftest/kernels/table.h"

namespace mplan {

// What no case of these checks has: a kind of op, one of its operands, or one of several kernels for an op.
// The first two come from ops.proto, so a new one is missed until it gets a case. It needs no GPU.
std::vector<std::string> Uncovered(const std::vector<KernelCheck>& checks);

}  // namespace mplan
