#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/data/corpus.h"
#include "runtime/data/samples/samples.h"
#include "runtime/data/samples/table_cache.h"

namespace mplan {

// Each split holds at least the samples that the run needs, and is null if it needs none.
struct Datasets {
  std::unique_ptr<Samples> train;
  std::unique_ptr<Samples> validation;
  std::unique_ptr<Samples> test;
  std::vector<std::string> summary;  // Lines for the log: each dataset's size and epochs.
};

// The training samples are those of the history's last leg. All builders call it.
Datasets OpenDatasets(const Corpus& corpus, const History& history, const Builders& builders = {});

// One of those splits, or an earlier leg, by itself.
std::unique_ptr<Samples> OpenSamples(const Corpus& corpus, const History& history, Split split);

// Moves the last leg's cursors on to a count of the run's samples.
void Advance(History& history, const Samples& train, int64_t consumed_samples);

}  // namespace mplan
