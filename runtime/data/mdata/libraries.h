#pragma once

#include <vector>

#include "support/cli/program.h"

namespace mplan {

// Those that read and encode text.
std::vector<Library> Libraries();

}  // namespace mplan
