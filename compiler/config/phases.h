#pragma once

#include <optional>

#include "compiler/config/config.h"
#include "compiler/config/stack.h"

namespace mplan {

// The first phase's config, with those of the later ones. Each phase is resolved as a whole config: the
// phase before, with its own keys on top.
std::optional<Config> ResolvePhases(const Stack& stack, Diagnostics& diagnostics);

}  // namespace mplan
