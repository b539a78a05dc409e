// Keys that a search leaves as the config has them.
#pragma once

#include <string>
#include <vector>

#include "compiler/tune/layouts.h"

namespace mplan {

using Pins = std::vector<std::string>;

// Those that the search varies.
std::vector<std::string> PinnableKeys();

// The spec's values for the pinned keys, and the defaults for the others.
Layout PinnedLayout(const Pins& pins, const Spec& spec);

// What to try where a layout does not fit: it with one more way to save memory. "auto" is no fixed
// recomputation, so pinning it leaves the search as it is.
std::vector<Layout> LeanerLayouts(const Layout& layout, const Pins& pins, const Spec& spec);

// The family's layouts that have the spec's values for the pinned keys.
LayoutFamily WithPins(LayoutFamily family, const Pins& pins, const Spec& spec);

}  // namespace mplan
