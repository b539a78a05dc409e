#pragma once

#include "runtime/cli/options.h"

namespace mplan {

// Refuses, before any long work, the files of the command line that this rank cannot write or must not
// replace.
void RequireOutputs(const RunOptions& options, int rank);

}  // namespace mplan
