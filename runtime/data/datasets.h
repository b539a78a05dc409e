#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/data/corpus.h"
#include "runtime/data/samples/samples.h"
#include "runtime/data/samples/table_cache.h"

namespace mplan {

// What the evaluations of one split read.
struct HeldOut {
  Split split = Split::kValidation;
  std::unique_ptr<Samples> samples;
  // The paths of the datasets whose samples those are, as many of each in turn, which every evaluation reads
  // again. None: they are the blend's, and each evaluation reads on.
  std::vector<std::string> sources;
};

// Each split holds at least the samples that the run needs, and is null if it needs none.
struct Datasets {
  std::unique_ptr<Samples> train;
  HeldOut validation;
  HeldOut test;
  std::vector<std::string> summary;  // Lines for the log: each dataset's size and epochs.
};

// The training samples are those of the history's last leg. All builders call it.
Datasets OpenDatasets(const Corpus& corpus, const History& history, const Builders& builders = {});

// One leg by itself.
std::unique_ptr<Samples> OpenSamples(const Corpus& corpus, const History& history, Split split);

HeldOut OpenHeldOut(const Corpus& corpus, Split split);

// Moves the last leg's cursors on to a count of the run's samples.
void Advance(History& history, const Samples& train, int64_t consumed_samples);

}  // namespace mplan
