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

void Blend::Order(std::span<const double> weights, std::span<const int64_t> limits, int64_t size,
                  TableWriter& table) {
  constexpr size_t kChoicesAtOnce = 1 << 20;
  const std::vector<double> shares = Normalize(weights);
  std::vector<double> taken(shares.size());
  std::vector<uint16_t> choices;
  std::vector<int64_t> tallies;
  tallies.reserve((size / kTallyInterval + 1) * shares.size());
  for (int64_t index = 0;; ++index) {
    if (index % kTallyInterval == 0) tallies.insert(tallies.end(), taken.begin(), taken.end());
    const size_t choice = FurthestBehind(shares, taken, index);
    if (index == size || static_cast<int64_t>(taken[choice]) == limits[choice]) break;
    choices.push_back(static_cast<uint16_t>(choice));
    ++taken[choice];
    if (choices.size() < kChoicesAtOnce) continue;
    table.Append(std::as_bytes(std::span(choices)));
    choices.clear();
  }
  table.Add(choices);
  table.Add(tallies);
}

Blend::Blend(Table table, size_t components)
    : table_(std::move(table)),
      components_(static_cast<int64_t>(components)),
      choices_(table_.Array<uint16_t>(0)),
      tallies_(table_.Array<int64_t>(1)) {}

size_t Blend::ComponentOf(int64_t index) const {
  const uint16_t component = table_.At(choices_, index);
  if (component >= components_) table_.RefuseDamage();
  return component;
}

int64_t Blend::TakenBefore(int64_t index, size_t component) const {
  const int64_t tally = index / kTallyInterval;
  return table_.At(tallies_, tally * components_ + static_cast<int64_t>(component)) +
         std::count(choices_.begin() + tally * kTallyInterval, choices_.begin() + index, component);
}

std::pair<const Samples&, int64_t> BlendedSamples::Find(int64_t index) const {
  CheckSampleIndex(*this, index);
  const size_t component = blend_.ComponentOf(index);
  const int64_t place = blend_.TakenBefore(index, component);
  blend_.table().RequireReadable();
  if (!components_[component]) blend_.table().RefuseDamage();
  return {*components_[component], place};
}

void BlendedSamples::Read(int64_t index, std::span<int32_t> tokens) const {
  const auto [component, place] = Find(index);
  component.Read(place, tokens);
}

SampleOrigin BlendedSamples::OriginOf(int64_t index) const {
  const auto [component, place] = Find(index);
  return component.OriginOf(place);
}

}  // namespace mplan
