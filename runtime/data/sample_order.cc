#include "runtime/data/sample_order.h"

#include <fmt/ranges.h>

#include <new>
#include <numeric>

#include "runtime/data/samples/blended_samples.h"
#include "runtime/data/samples/cyclic_samples.h"
#include "runtime/data/samples/source_samples.h"
#include "runtime/data/samples/synthetic_samples.h"
#include "support/units.h"

namespace mplan {
namespace {

class LaterSamples final : public Samples {
 public:
  LaterSamples(int64_t first, std::unique_ptr<Samples> samples)
      : first_(first), samples_(std::move(samples)) {}

  int64_t size() const override { return first_ + samples_->size(); }
  void Read(int64_t index, std::span<int32_t> tokens) const override {
    samples_->Read(index - first_, tokens);
  }
  int32_t DatasetOf(int64_t index) const override { return samples_->DatasetOf(index - first_); }
  SampleOrigin OriginOf(int64_t index) const override { return samples_->OriginOf(index - first_); }

 private:
  int64_t first_;
  std::unique_ptr<Samples> samples_;
};

Recipe NeedingMemory(Recipe recipe, const std::string& what) {
  recipe.write = [write = recipe.write, what](TableWriter& table) {
    try {
      write(table);
    } catch (const std::bad_alloc&) {
      throw Error(
          "out of memory while ordering the samples of {}; ask for more host memory or train for less", what);
    }
  };
  return recipe;
}

// In Megatron's order.
int64_t WindowsOf(const Leg& leg, const Quota& quota, size_t source) {
  const int64_t samples = quota.samples[source];
  return samples == 0 ? 0 : CountEpochs(leg.sources[source].tokens, leg.seq_length, samples).windows;
}

Recipe BlendRecipe(const Leg& leg, const Quota& quota, bool is_first) {
  std::vector<int64_t> limits = quota.samples;
  for (size_t source = 0; is_first && source < limits.size(); ++source)
    limits[source] = WindowsOf(leg, quota, source);
  const std::vector<double> weights = WeightsOf(leg);
  return NeedingMemory({.key = fmt::format("blend {} of {} within {}", quota.blend, fmt::join(weights, " "),
                                           fmt::join(limits, " ")),
                        .bytes = quota.blend * 2,
                        .write = [weights, limits, size = quota.blend](
                                     TableWriter& table) { Blend::Order(weights, limits, size, table); }},
                       "the blend");
}

// Its size is that of the blend, which is known only once that is built.
Recipe CycleRecipe(const Leg& leg, const Quota& quota, TableCache& cache) {
  const std::optional<Recipe> blend =
      leg.IsBlend() ? std::optional(BlendRecipe(leg, quota, /*is_first=*/true)) : std::nullopt;
  const int64_t most = blend ? quota.blend : WindowsOf(leg, quota, 0);
  const auto write = [&cache, blend, most, sources = leg.sources.size()](TableWriter& table) {
    CyclicSamples::Order(blend ? Blend(cache.Get(*blend), sources).size() : most, table);
  };
  return NeedingMemory(
      {.key = fmt::format("cycle {} {}", most, blend ? blend->key : ""), .bytes = most * 4, .write = write},
      "the cycle");
}

}  // namespace

SampleOrder::SampleOrder(const Corpus& corpus, History history, Split split, TableCache& cache)
    : corpus_(corpus),
      history_(std::move(history)),
      split_(split),
      cache_(cache),
      format_{.seq_length = leg().seq_length, .vocab = corpus.plan().training().vocab(), .seed = leg().seed},
      quota_(QuotaOf(leg(), IsFirst())),
      first_quota_(QuotaOf(history_.front(), /*is_first=*/true)),
      earlier_(EarlierPlaces(history_)) {
  RequireEnough();
}

void SampleOrder::RequireEnough() const {
  if (HasEnough(leg())) return;
  const int64_t available = std::accumulate(quota_.samples.begin(), quota_.samples.end(), int64_t{0});
  throw Error(
      "the run needs {} {}{} samples, and {} of {} holds {}: a blend without weights never repeats; "
      "set `data.weights`, or use fewer samples",
      FormatCount(leg().requested - leg().consumed), IsFirst() && leg().consumed == 0 ? "" : "more ",
      SplitName(split_), IsFirst() && leg().consumed == 0 ? "one epoch" : "what is unread",
      fmt::join(corpus_.plan().data().paths(), ", "), FormatCount(available - leg().consumed));
}

Visit SampleOrder::VisitAt(Place place) const {
  const Leg& visitor = history_[place.leg];
  const bool is_last = place.leg + 1 == history_.size();
  Visit visit{.is_megatrons = place.leg == 0,
              .seq_length = visitor.seq_length,
              .seed = visitor.seed,
              .taken = is_last ? 0 : visitor.sources[place.source].taken};
  if (is_last || place.leg == 0) visit.requested = (is_last ? quota_ : first_quota_).samples[place.source];
  if (visitor.cyclic && !is_last) visit.scattered = [this, place] { return ReadInCycle(place.source); };
  return visit;
}

Recipe SampleOrder::SourceRecipe(size_t source) const {
  const Source& own = leg().sources[source];
  std::vector<Place> places = earlier_[source];
  places.push_back({.leg = history_.size() - 1, .source = source});
  std::vector<Visit> visits;
  std::string key = fmt::format("source {} {} {}", own.fingerprint, own.sequences.begin, own.sequences.end);
  for (const Place place : places) {
    const Visit visit = VisitAt(place);
    if (visit.requested == 0 && visit.taken == 0) continue;
    visits.push_back(visit);
    // So that a run of another length finds Megatron's table, if that is the same.
    const Epochs epochs = visit.is_megatrons ? CountEpochs(own.tokens, visit.seq_length, visit.requested)
                                             : Epochs{.windows = visit.requested};
    key += fmt::format("; {} {} {} {} {} {}", visit.seq_length, visit.seed, epochs.count,
                       epochs.leading_count, epochs.windows, visit.taken);
    if (visit.scattered) {
      key += fmt::format(" in {} of {} as {}", history_[0].consumed,
                         CycleRecipe(history_[0], first_quota_, cache_).key, place.source);
    }
  }
  const int64_t tokens =
      TokensTakenAt(history_, earlier_[source]) + quota_.samples[source] * leg().seq_length;
  const int64_t epochs = CeilDiv(tokens, own.tokens);
  const std::shared_ptr<const IndexedDataset> dataset = corpus_.DatasetOf(own);
  return NeedingMemory(
      {.key = key,
       .bytes = epochs * (own.sequences.size() * 9 / 2 + own.tokens / leg().seq_length * 4),
       .write = [dataset, sequences = own.sequences,
                 visits](TableWriter& table) { OrderSource(*dataset, sequences, visits, table); }},
      dataset->prefix());
}

std::vector<bool> SampleOrder::ReadInCycle(size_t source) const {
  std::call_once(cycle_found_, [this] {
    const Leg& first = history_.front();
    const Table cycle = cache_.Get(CycleRecipe(first, first_quota_, cache_));
    const std::span<const uint32_t> order = cycle.Array<uint32_t>(0);
    std::vector<bool> is_read(order.size());
    for (int64_t sample = 0; sample < first.consumed; ++sample) is_read.at(cycle.At(order, sample)) = true;
    if (!first.IsBlend()) return read_in_cycle_.push_back(std::move(is_read));
    const Blend blend(cache_.Get(BlendRecipe(first, first_quota_, /*is_first=*/true)), first.sources.size());
    read_in_cycle_.resize(first.sources.size());
    for (int64_t sample = 0; sample < std::ssize(is_read); ++sample)
      read_in_cycle_[blend.ComponentOf(sample)].push_back(is_read[sample]);
  });
  return read_in_cycle_[source];
}

// The blend is first, since it takes longest.
std::vector<Recipe> SampleOrder::Recipes() const {
  std::vector<Recipe> recipes;
  if (leg().IsBlend()) recipes.push_back(BlendRecipe(leg(), quota_, IsFirst()));
  for (size_t source = 0; source < leg().sources.size(); ++source) {
    if (Reads(source)) recipes.push_back(SourceRecipe(source));
  }
  if (leg().cyclic) recipes.push_back(CycleRecipe(leg(), quota_, cache_));
  return recipes;
}

std::unique_ptr<Samples> SampleOrder::OpenSource(size_t source) const {
  if (!Reads(source)) return nullptr;
  const Source& own = leg().sources[source];
  return std::make_unique<SourceSamples>(corpus_.DatasetOf(own), own.sequences, format_,
                                         cache_.Get(SourceRecipe(source)));
}

std::unique_ptr<Samples> SampleOrder::Open() const {
  const int64_t first = SamplesBeforeLastLeg(history_);
  if (leg().sources.empty())
    return std::make_unique<SyntheticSamples>(format_, split_, first + leg().requested);
  std::vector<std::unique_ptr<Samples>> sources(leg().sources.size());
  for (size_t source = 0; source < sources.size(); ++source) sources[source] = OpenSource(source);
  std::unique_ptr<Samples> samples;
  if (leg().IsBlend()) {
    Blend blend(cache_.Get(BlendRecipe(leg(), quota_, IsFirst())), sources.size());
    samples = std::make_unique<BlendedSamples>(std::move(blend), std::move(sources));
  } else {
    samples = std::move(sources.front());
  }
  if (leg().cyclic)
    samples =
        std::make_unique<CyclicSamples>(std::move(samples), cache_.Get(CycleRecipe(leg(), quota_, cache_)));
  return std::make_unique<LaterSamples>(first, std::move(samples));
}

std::vector<std::string> SampleOrder::Describe() const {
  std::optional<Blend> blend;
  if (leg().IsBlend()) blend.emplace(cache_.Get(BlendRecipe(leg(), quota_, IsFirst())), leg().sources.size());
  std::vector<std::string> lines;
  for (size_t source = 0; source < leg().sources.size(); ++source) {
    const Source& own = leg().sources[source];
    const int64_t samples =
        blend ? blend->TakenBefore(std::min(leg().requested, blend->size()), source) : leg().requested;
    const double epochs =
        static_cast<double>(TokensTakenAt(history_, earlier_[source]) + samples * leg().seq_length) /
        static_cast<double>(std::max<int64_t>(own.tokens, 1));
    lines.push_back(
        fmt::format("{} data: {}, {} tokens, {} epochs", SplitName(split_), corpus_.DatasetOf(own)->prefix(),
                    FormatCount(own.tokens),
                    epochs < 0.1 ? fmt::format("{:.2g}", epochs) : fmt::format("{:.2f}", epochs)));
  }
  return lines;
}

}  // namespace mplan
