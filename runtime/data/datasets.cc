#include "runtime/data/datasets.h"

#include <array>
#include <optional>

#include "runtime/data/sample_order.h"

namespace mplan {
namespace {

void Append(auto& all, const auto& more) { all.insert(all.end(), more.begin(), more.end()); }

}  // namespace

Datasets OpenDatasets(const Corpus& corpus, const History& history, const Builders& builders) {
  TableCache cache(corpus.plan());
  std::array<std::optional<SampleOrder>, kSplits.size()> orders;
  std::vector<Recipe> recipes;
  for (const Split split : kSplits) {
    History legs = split == Split::kTrain ? history : History{corpus.FirstLeg(split)};
    if (legs.empty() || legs.back().requested == 0) continue;
    Append(recipes,
           orders.at(static_cast<size_t>(split)).emplace(corpus, std::move(legs), split, cache).Recipes());
  }
  cache.Prepare(recipes, builders);

  Datasets datasets;
  const std::array splits = {&datasets.train, &datasets.validation, &datasets.test};
  for (size_t split = 0; split < splits.size(); ++split) {
    if (const std::optional<SampleOrder>& order = orders.at(split)) {
      *splits.at(split) = order->Open();
      Append(datasets.summary, order->Describe());
    }
  }
  Append(datasets.summary, corpus.CheckEndToken());
  if (corpus.plan().data().paths().empty())
    datasets.summary.emplace_back("data: synthetic random tokens, because `data.paths` is not set");
  return datasets;
}

std::unique_ptr<Samples> OpenSamples(const Corpus& corpus, const History& history, Split split) {
  TableCache cache(corpus.plan());
  const SampleOrder order(corpus, history, split, cache);
  cache.Prepare(order.Recipes(), {});
  return order.Open();
}

void Advance(History& history, const Samples& train, int64_t consumed_samples) {
  const int64_t first = SamplesBeforeLastLeg(history);
  for (Leg& leg = history.back(); first + leg.consumed < consumed_samples; ++leg.consumed) {
    if (!leg.sources.empty()) ++leg.sources[train.DatasetOf(first + leg.consumed)].taken;
  }
}

}  // namespace mplan
