#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/data/corpus.h"
#include "runtime/data/samples/samples.h"
#include "runtime/data/samples/source_order.h"
#include "runtime/data/samples/table_cache.h"

namespace mplan {

// The samples of a history's last leg, and the tables that they take.
class SampleOrder {
 public:
  SampleOrder(const Corpus& corpus, History history, Split split, TableCache& cache);

  std::vector<Recipe> Recipes() const;
  // They are numbered from the start of the run, and those of earlier legs cannot be read.
  std::unique_ptr<Samples> Open() const;
  // A line for each dataset: its size, and how many epochs of it the run takes in all.
  std::vector<std::string> Describe() const;

 private:
  const Leg& leg() const { return history_.back(); }
  bool IsFirst() const { return history_.size() == 1; }
  bool Reads(size_t source) const { return quota_.samples[source] > 0; }
  void RequireEnough() const;
  Visit VisitAt(Place place) const;
  Recipe SourceRecipe(size_t source) const;
  std::unique_ptr<Samples> OpenSource(size_t source) const;
  std::vector<bool> ReadInCycle(size_t source) const;

  const Corpus& corpus_;
  const History history_;
  const Split split_;
  TableCache& cache_;
  const SampleFormat format_;
  const Quota quota_;
  const Quota first_quota_;
  const std::vector<std::vector<Place>> earlier_;
  mutable std::once_flag cycle_found_;
  mutable std::vector<std::vector<bool>> read_in_cycle_;  // By source of the first leg.
};

}  // namespace mplan
