#pragma once

#include <optional>
#include <string>

#include "compiler/config/config.h"
#include "compiler/config/layer.h"

namespace mplan {

// Fills the table's spec from what was written, and checks it. Returns nothing if `diagnostics` then has an
// error, or a value was refused earlier. A rate's schedule that several phases share is not checked against
// this one's length.
std::optional<Config> Resolve(KeyTable& table, const std::string& name, const Layer& written,
                              Diagnostics& diagnostics, bool shares_schedule = false);

}  // namespace mplan
