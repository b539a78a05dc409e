#pragma once

#include <string>

#include "compiler/config/config.h"

namespace mplan {

// A file that needs no other, with every key that the config or what it extends has set.
std::string AsToml(const Config& config, const Diagnostics& warnings);

}  // namespace mplan
