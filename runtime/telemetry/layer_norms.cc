#include "runtime/telemetry/layer_norms.h"

#include <cmath>

namespace mplan {

// The device sees clipped gradients, which differ from the whole norm's by one factor.
LayerNorms SummariseLayers(std::span<const float> squares, double gradient_norm) {
  LayerNorms norms;
  double clipped = 0;
  for (; squares.size() >= 3; squares = squares.subspan(3)) {
    clipped += squares[0];
    norms.gradients.push_back(std::sqrt(squares[0]));
    norms.weights.push_back(std::sqrt(squares[1]));
    norms.updates.push_back(std::sqrt(squares[2]));
  }
  for (double& norm : norms.gradients) norm *= clipped > 0 ? gradient_norm / std::sqrt(clipped) : 0;
  return norms;
}

}  // namespace mplan
