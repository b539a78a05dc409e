#pragma once

#include <nlohmann/json.hpp>

namespace mplan {

// Rewrites a manifest of format 1 in today's form, as far as it tells by itself. Its `history` stays empty,
// and `first_order` holds the clues from which a run finds it, once the datasets are at hand.
void UpgradeVersion1(nlohmann::json& manifest);

}  // namespace mplan
