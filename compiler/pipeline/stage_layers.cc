#include "compiler/pipeline/stage_layers.h"

#include "compiler/model/decoder.h"

namespace mplan {

// Each layer goes to the stage with the least work, the output head counted. Ties go to later
// stages, which hold fewer micro-batches at a time.
std::vector<int64_t> BalancedLayers(const ModelSpec& model, int64_t stages) {
  const double head = HeadCostInLayers(model);
  std::vector<int64_t> layers(stages, 1);
  const auto work = [&](int64_t stage) {
    return static_cast<double>(layers[stage]) + (stage == stages - 1 ? head : 0);
  };
  for (int64_t placed = stages; placed < model.layers; ++placed) {
    int64_t lightest = stages - 1;
    for (int64_t stage = stages - 1; stage >= 0; --stage) {
      if (work(stage) < work(lightest)) lightest = stage;
    }
    ++layers[lightest];
  }
  return layers;
}

std::vector<int64_t> StageLayers(const Spec& spec) {
  const ParallelSpec& parallel = spec.parallel;
  if (!parallel.stage_layers.empty()) return parallel.stage_layers;
  return BalancedLayers(spec.model, parallel.pipeline * parallel.virtual_stages);
}

}  // namespace mplan
