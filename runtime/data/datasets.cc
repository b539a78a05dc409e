#include "runtime/data/datasets.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "runtime/data/sample_order.h"

namespace mplan {
namespace {

void Append(auto& all, const auto& more) { all.insert(all.end(), more.begin(), more.end()); }

// The first `each` samples of every part, in turn.
class JoinedSamples final : public Samples {
 public:
  struct Part {
    std::unique_ptr<Samples> samples;
    int32_t dataset = 0;
  };

  JoinedSamples(std::vector<Part> parts, int64_t each) : parts_(std::move(parts)), each_(each) {}

  int64_t size() const override { return std::ssize(parts_) * each_; }
  void Read(int64_t index, std::span<int32_t> tokens) const override {
    CheckSampleIndex(*this, index);
    parts_[index / each_].samples->Read(index % each_, tokens);
  }
  int32_t DatasetOf(int64_t index) const override { return parts_[index / each_].dataset; }

 private:
  std::vector<Part> parts_;
  int64_t each_;
};

class HeldOutOrder {
 public:
  HeldOutOrder(const Corpus& corpus, Split split, TableCache& cache)
      : corpus_(corpus), split_(split), legs_(corpus.HeldOutLegs(split)) {
    for (const Leg& leg : legs_) orders_.emplace_back(corpus, History{leg}, split, cache);
  }

  std::vector<Recipe> Recipes() const {
    std::vector<Recipe> recipes;
    for (const SampleOrder& order : orders_) Append(recipes, order.Recipes());
    return recipes;
  }

  std::vector<std::string> Describe() const {
    std::vector<std::string> lines;
    for (const SampleOrder& order : orders_) Append(lines, order.Describe());
    return lines;
  }

  HeldOut Open() const {
    if (orders_.empty()) return {.split = split_};
    if (!corpus_.EvaluatesBySource()) return {.split = split_, .samples = orders_.front().Open()};
    const auto& paths = corpus_.plan().data().paths();
    int32_t next_other = paths.size();  // Those that the blend lacks are numbered after its own.
    HeldOut held_out{.split = split_};
    std::vector<JoinedSamples::Part> parts;
    for (size_t place = 0; place < legs_.size(); ++place) {
      const std::string& path = held_out.sources.emplace_back(legs_[place].sources.front().path);
      const auto in_blend = static_cast<int32_t>(std::ranges::find(paths, path) - paths.begin());
      parts.push_back({orders_[place].Open(), in_blend < paths.size() ? in_blend : next_other++});
    }
    held_out.samples = std::make_unique<JoinedSamples>(std::move(parts), legs_.front().requested);
    return held_out;
  }

 private:
  const Corpus& corpus_;
  Split split_;
  std::vector<Leg> legs_;
  std::deque<SampleOrder> orders_;  // By leg.
};

}  // namespace

Datasets OpenDatasets(const Corpus& corpus, const History& history, const Builders& builders) {
  TableCache cache(corpus.plan());
  std::optional<SampleOrder> train;
  std::vector<Recipe> recipes;
  if (!history.empty() && history.back().requested > 0)
    recipes = train.emplace(corpus, history, Split::kTrain, cache).Recipes();
  const HeldOutOrder validation(corpus, Split::kValidation, cache);
  const HeldOutOrder test(corpus, Split::kTest, cache);
  for (const HeldOutOrder* order : {&validation, &test}) Append(recipes, order->Recipes());
  cache.Prepare(recipes, builders);

  Datasets datasets{
      .train = train ? train->Open() : nullptr, .validation = validation.Open(), .test = test.Open()};
  if (train) datasets.summary = train->Describe();
  for (const HeldOutOrder* order : {&validation, &test}) Append(datasets.summary, order->Describe());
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

HeldOut OpenHeldOut(const Corpus& corpus, Split split) {
  TableCache cache(corpus.plan());
  const HeldOutOrder order(corpus, split, cache);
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
