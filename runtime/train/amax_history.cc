#include "runtime/train/amax_history.h"

#include <algorithm>

#include "schema/fp8_scale.h"
#include "schema/state.h"

namespace mplan {
namespace {

View TableOf(const Resources& run) { return run.executor[FindState(run.rank.program(), kFp8Scales)]; }

std::vector<Fp8Scale> ReadScales(const Resources& run) {
  const View table = TableOf(run);
  if (!table) return {};
  std::vector<Fp8Scale> scales(table.rows);
  run.device.Copy(scales.data(), table.data, table.bytes());
  run.device.Synchronize();
  return scales;
}

}  // namespace

std::vector<float> ReadAmaxHistory(const Resources& run) {
  const std::vector<Fp8Scale> scales = ReadScales(run);
  std::vector<float> history(scales.size());
  std::ranges::transform(scales, history.begin(), &Fp8Scale::amax_history);
  return history;
}

void RestoreAmaxHistory(const Resources& run, std::span<const float> history) {
  std::vector<Fp8Scale> scales = ReadScales(run);
  if (scales.empty()) return;
  // Those of the experts and the head come last, and only where they compute in FP8.
  for (size_t i = 0; i < std::min(scales.size(), history.size()); ++i) {
    scales[i].amax = history[i];
    UpdateScale(scales[i]);
  }
  run.device.Copy(TableOf(run).data, scales.data(), TableOf(run).bytes());
  run.device.Synchronize();
}

}  // namespace mplan
