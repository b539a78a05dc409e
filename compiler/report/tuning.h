#pragma once

#include <optional>
#include <string>

#include "compiler/tune/search.h"

namespace mplan {

// The best layouts beside the config's own, if that is valid, and what sets each apart from the winner.
std::string DescribeTrials(const std::vector<Trial>& best, const std::optional<Trial>& own);

}  // namespace mplan
