#include "runtime/data/split.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/data/samples/numpy_rules.h"

namespace mplan {

std::string_view SplitName(Split split) {
  constexpr std::array<std::string_view, kSplits.size()> kNames = {"train", "validation", "test"};
  return kNames.at(static_cast<size_t>(split));
}

Range SplitRange(std::span<const double> weights, Split split, int64_t sequences) {
  std::vector<double> shares = Normalize(weights);
  shares.resize(kSplits.size());
  const auto boundary = [&](int splits_before) {
    const double share = std::accumulate(shares.begin(), shares.begin() + splits_before, 0.0);
    // llrint rounds ties to even, as Python's round does.
    return std::clamp<int64_t>(std::llrint(share * static_cast<double>(sequences)), 0, sequences);
  };
  return {.begin = boundary(static_cast<int>(split)), .end = boundary(static_cast<int>(split) + 1)};
}

}  // namespace mplan
