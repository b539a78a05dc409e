#pragma once

#include <span>

#include "runtime/telemetry/telemetry.h"

namespace mplan {

// `squares` is the content of the state kLayerSquares after a step with that whole gradient's norm.
LayerNorms SummariseLayers(std::span<const float> squares, double gradient_norm);

}  // namespace mplan
