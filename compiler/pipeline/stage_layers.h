#pragma once

#include <cstdint>
#include <vector>

#include "compiler/config/spec.h"

namespace mplan {

// The layers in each stage, where the config does not list them.
std::vector<int64_t> BalancedLayers(const ModelSpec& model, int64_t stages);

// Those that it lists, or else the balanced ones.
std::vector<int64_t> StageLayers(const Spec& spec);

}  // namespace mplan
