// What a run has read. The order of its samples is a function of this and of the datasets.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/data/range.h"

namespace mplan {

// A dataset's part in a leg.
struct Source {
  std::string path;  // As the config last gave it. It is known by its fingerprint.
  std::string fingerprint;
  Range sequences;  // Of the split, as are the tokens.
  int64_t tokens = 0;
  double weight = 0;  // Without `data.weights`: the samples that it can give without repeating.
  int64_t taken = 0;  // Its cursor: the samples that the leg has read of it.
};

// A part of a run in which the order stays the same. The first leg has Megatron's order. In later ones,
// each source gives what is unread first.
struct Leg {
  int64_t seq_length = 0;
  uint32_t seed = 0;
  bool weighted = false;
  bool cyclic = false;  // Only ever the first.
  int64_t requested = 0;
  int64_t consumed = 0;
  std::vector<Source> sources;  // In the order of `data.paths`. None: synthetic tokens.

  bool IsBlend() const { return weighted || sources.size() > 1; }
};

using History = std::vector<Leg>;

int64_t SamplesBeforeLastLeg(const History& history);
std::vector<double> WeightsOf(const Leg& leg);
// A blend without weights never repeats, so it can be too short.
bool HasEnough(const Leg& leg);

// The samples that a leg asks of each source, and those of its blend.
struct Quota {
  std::vector<int64_t> samples;
  int64_t blend = 0;
};
Quota QuotaOf(const Leg& leg, bool is_first);

struct Place {
  size_t leg = 0;
  size_t source = 0;
};
// For each source of the last leg, where it stands in the earlier ones. A dataset that is named twice is two
// sources.
std::vector<std::vector<Place>> EarlierPlaces(const History& history);
int64_t TokensTakenAt(const History& history, const std::vector<Place>& places);

// The history whose last leg takes the run up to `final_samples`, under a plan whose own first leg would be
// `planned`. A new leg begins only if the last one cannot go on.
History Continue(History history, Leg planned, int64_t final_samples, bool is_branch);

}  // namespace mplan
