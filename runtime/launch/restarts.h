#pragma once

#include <functional>

#include "runtime/launch/local.h"

namespace mplan {

// Calls `start`, and again after each fault of its ranks, up to `restarts` times. Returns the last status.
// The job script of compiler/job/restarts.cc follows the same rules.
int RunWithRestarts(int restarts, const std::function<LocalEnding()>& start);

}  // namespace mplan
