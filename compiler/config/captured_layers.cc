#include "compiler/config/captured_layers.h"

#include <set>

namespace mplan {

std::vector<int64_t> CapturedLayers(const Spec& spec) {
  const std::set<int64_t> listed(spec.capture.layers.begin(), spec.capture.layers.end());
  std::vector<int64_t> layers;
  for (int64_t layer = 0; layer < spec.model.layers; ++layer) {
    if (listed.empty() ? layer % spec.capture.layer_stride == 0 : listed.contains(layer))
      layers.push_back(layer);
  }
  return layers;
}

}  // namespace mplan
