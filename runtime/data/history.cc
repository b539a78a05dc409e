#include "runtime/data/history.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "runtime/data/samples/numpy_rules.h"

namespace mplan {
namespace {

// Megatron builds each component of a weighted blend this much longer than its share.
constexpr double kBlendMargin = 1 + 0.005;

int64_t CeilTimes(int64_t count, double factor) {
  return static_cast<int64_t>(std::ceil(static_cast<double>(count) * factor));
}

bool HaveSameOrder(const Leg& a, const Leg& b) {
  return a.seq_length == b.seq_length && a.seed == b.seed && a.weighted == b.weighted &&
         std::ranges::equal(a.sources, b.sources, [&a](const Source& one, const Source& other) {
           return one.fingerprint == other.fingerprint && (!a.weighted || one.weight == other.weight);
         });
}

// Then what is unread comes first anyway, and only a cyclic order depends on the run's length.
bool StaysInFirstEpoch(Leg leg, int64_t requested) {
  leg.requested = std::max(leg.requested, requested);
  const Quota quota = QuotaOf(leg, /*is_first=*/true);
  for (size_t place = 0; place < leg.sources.size(); ++place) {
    if (quota.samples[place] > (leg.sources[place].tokens - 1) / leg.seq_length) return false;
  }
  return true;
}

}  // namespace

int64_t SamplesBeforeLastLeg(const History& history) {
  int64_t samples = 0;
  for (size_t leg = 0; leg + 1 < history.size(); ++leg) samples += history[leg].consumed;
  return samples;
}

std::vector<double> WeightsOf(const Leg& leg) {
  std::vector<double> weights;
  weights.reserve(leg.sources.size());
  for (const Source& source : leg.sources) weights.push_back(source.weight);
  return weights;
}

bool HasEnough(const Leg& leg) {
  const std::vector<double> weights = WeightsOf(leg);
  return !leg.IsBlend() || leg.weighted ||
         std::accumulate(weights.begin(), weights.end(), 0.0) >= static_cast<double>(leg.requested);
}

Quota QuotaOf(const Leg& leg, bool is_first) {
  if (!leg.IsBlend()) return {.samples = std::vector(leg.sources.size(), leg.requested), .blend = 0};
  Quota quota{.blend = is_first && leg.weighted ? 0 : leg.requested};
  const std::vector<double> weights = WeightsOf(leg);
  for (const double share : Normalize(weights)) {
    const int64_t samples = share > 0 ? CeilTimes(leg.requested, share) : 0;
    if (!leg.weighted) {
      quota.samples.push_back(static_cast<int64_t>(weights[quota.samples.size()]));
    } else if (is_first) {
      quota.samples.push_back(CeilTimes(samples, kBlendMargin));
      quota.blend += samples;
    } else {
      quota.samples.push_back(samples + (samples > 0 ? 1 : 0));  // A blend may be one sample ahead.
    }
  }
  return quota;
}

std::vector<std::vector<Place>> EarlierPlaces(const History& history) {
  using Identity = std::pair<std::string_view, int>;
  std::map<Identity, std::vector<Place>> seen;
  std::vector<std::vector<Place>> places;
  for (size_t leg = 0; leg < history.size(); ++leg) {
    std::map<std::string_view, int> copies;
    for (size_t source = 0; source < history[leg].sources.size(); ++source) {
      const std::string& fingerprint = history[leg].sources[source].fingerprint;
      std::vector<Place>& own = seen[{fingerprint, copies[fingerprint]++}];
      leg + 1 < history.size() ? own.push_back({leg, source}) : places.push_back(own);
    }
  }
  return places;
}

int64_t TokensTakenAt(const History& history, const std::vector<Place>& places) {
  int64_t tokens = 0;
  for (const auto& [leg, source] : places)
    tokens += history[leg].sources[source].taken * history[leg].seq_length;
  return tokens;
}

History Continue(History history, Leg planned, int64_t final_samples, bool is_branch) {
  Leg& last = history.back();
  const bool is_first = history.size() == 1 && !last.sources.empty();
  const int64_t requested = final_samples - SamplesBeforeLastLeg(history);
  if (HaveSameOrder(last, planned) && (!is_first || last.cyclic == planned.cyclic)) {
    const bool is_as_long = is_first && last.requested == planned.requested && requested <= last.requested;
    const bool goes_on = !is_first || (is_as_long && !is_branch) ||
                         ((is_as_long || !last.cyclic) && StaysInFirstEpoch(last, requested));
    if (goes_on) {
      if (!is_as_long) last.requested = requested;
      for (size_t place = 0; place < last.sources.size(); ++place)
        last.sources[place].path = planned.sources[place].path;
      return history;
    }
  }
  planned.cyclic = false;
  planned.requested = requested - last.consumed;
  history.push_back(std::move(planned));
  Leg& next = history.back();
  const std::vector<std::vector<Place>> places = EarlierPlaces(history);
  for (size_t place = 0; !next.weighted && place < places.size(); ++place) {
    Source& source = next.sources[place];
    const int64_t windows =
        std::max<int64_t>(source.tokens - TokensTakenAt(history, places[place]), 0) / next.seq_length;
    source.weight = static_cast<double>(windows);
  }
  return history;
}

}  // namespace mplan
