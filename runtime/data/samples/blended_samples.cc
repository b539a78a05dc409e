#include "runtime/data/samples/blended_samples.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/data/samples/numpy_rules.h"

namespace mplan {
namespace {

// The first of them, on a tie.
size_t FurthestBehind(std::span<const double> shares, std::span<const double> taken, int64_t index) {
  const auto due = static_cast<double>(std::max<int64_t>(index, 1));
  size_t furthest = 0;
  double largest_lag = -std::numeric_limits<double>::infinity();
  for (size_t component = 0; component < shares.size(); ++component) {
    const double lag = shares[component] * due - taken[component];
    if (lag > largest_lag && shares[component] > 0) {
      largest_lag = lag;
      furthest = component;
    }
  }
  return furthest;
}

}  // namespace

BlendedSamples::BlendedSamples(std::vector<std::unique_ptr<Samples>> components,
                               std::span<const double> weights, int64_t size)
    : components_(std::move(components)) {
  const std::vector<double> shares = Normalize(weights);
  std::vector<double> taken(shares.size());
  choices_.reserve(size);
  for (int64_t index = 0;; ++index) {
    if (index % kTallyInterval == 0) tallies_.push_back(taken);
    const size_t choice = FurthestBehind(shares, taken, index);
    if (index == size || static_cast<int64_t>(taken[choice]) == components_[choice]->size()) break;
    choices_.push_back(static_cast<uint16_t>(choice));
    ++taken[choice];
  }
}

int64_t BlendedSamples::TakenBefore(int64_t index, size_t component) const {
  const int64_t tally = index / kTallyInterval;
  return static_cast<int64_t>(tallies_[tally][component]) +
         std::count(choices_.begin() + tally * kTallyInterval, choices_.begin() + index, component);
}

void BlendedSamples::Read(int64_t index, std::span<int32_t> tokens) const {
  CheckSampleIndex(*this, index);
  const size_t component = choices_[index];
  components_[component]->Read(TakenBefore(index, component), tokens);
}

}  // namespace mplan
