#pragma once

#include "compiler/config/config.h"

namespace mplan {

// The refusal of a plan that is too large for its GPUs: its memory by kind, and the smallest
// changes to the config that fit. Each of them has been compiled to find that out. `config` and `plan` are
// of one phase.
Diagnostic DoesNotFit(const ConfigSource& source, const Config& config, const pb::Plan& plan);

}  // namespace mplan
