// An expensive run must be meant: its config says that it has no data, or saves nothing, on purpose.
#pragma once

#include "compiler/config/config.h"

namespace mplan {

// Makes an expensive plan a trial if its tokens are random only by default. Returns the warning of that, or
// the error that forbids running it.
std::optional<Diagnostic> ReviewIntent(const Config& config, pb::Plan& plan);

}  // namespace mplan
