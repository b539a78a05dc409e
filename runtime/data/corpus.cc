#include "runtime/data/corpus.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <numeric>
#include <set>

#include "runtime/data/expand_path.h"
#include "runtime/data/parallel_for.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/units.h"

namespace mplan {
namespace {

// They mostly wait for a file server.
constexpr int kOpeningThreads = 16;

void CheckWeights(const google::protobuf::RepeatedField<double>& weights, std::string_view key) {
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (!std::isfinite(sum) || sum <= 0 ||
      std::ranges::any_of(weights, [](double weight) { return weight < 0; })) {
    throw Error("`{}` is [{}]; it needs a number above zero, and none below", key, fmt::join(weights, ", "));
  }
}

void CheckSettings(const pb::Data& data) {
  if (data.paths_size() > UINT16_MAX) {  // A blend keeps each sample's dataset in two bytes.
    throw Error("`data.paths` names {} datasets, and the limit is {}; merge some",
                FormatCount(data.paths_size()), FormatCount(UINT16_MAX));
  }
  CheckWeights(data.split(), "data.split");
  if (data.weights().empty()) return;
  if (data.weights_size() != data.paths_size()) {
    throw Error("`data.weights` has {} entries and `data.paths` has {}; give one weight a path",
                data.weights_size(), data.paths_size());
  }
  CheckWeights(data.weights(), "data.weights");
}

std::shared_ptr<const IndexedDataset> Open(const std::string& path, const pb::Plan& plan) {
  auto dataset =
      std::make_shared<const IndexedDataset>(ExpandPath(path).string(), IndexedDataset::Check::kSizes);
  dataset->CheckVocabulary(plan.training().vocab());
  return dataset;
}

}  // namespace

Corpus::Corpus(const pb::Plan& plan)
    : plan_(&plan), datasets_(plan.data().paths_size()), evaluated_(plan.data().evaluated_size()) {
  if (datasets_.empty() && evaluated_.empty()) return;
  CheckSettings(plan.data());
  ParallelFor(std::ssize(datasets_), kOpeningThreads, [&](int64_t place) {
    datasets_[place] = Open(plan.data().paths(static_cast<int>(place)), plan);
  });
  OpenEvaluated();
  FindTokenizer();
  CheckSplit(Split::kTrain, FirstLeg(Split::kTrain));
  for (const Split split : {Split::kValidation, Split::kTest}) {
    for (const Leg& leg : HeldOutLegs(split)) CheckSplit(split, leg);
  }
}

void Corpus::OpenEvaluated() {
  const pb::Data& data = plan_->data();
  std::map<std::string_view, size_t> places;
  for (int place = 0; place < data.paths_size(); ++place) places.emplace(data.paths(place), place);
  ParallelFor(std::ssize(evaluated_), kOpeningThreads, [&](int64_t place) {
    const std::string& path = data.evaluated(static_cast<int>(place)).path();
    const auto found = places.find(path);
    evaluated_[place] = found != places.end() ? datasets_[found->second] : Open(path, *plan_);
  });

  std::map<std::string, std::string> trained;  // Paths by fingerprint.
  for (int place = 0; place < data.evaluated_size(); ++place) {
    if (!data.evaluated(place).whole())
      trained.emplace(evaluated_[place]->fingerprint(), data.evaluated(place).path());
  }
  for (int place = 0; place < data.evaluated_size(); ++place) {
    if (!data.evaluated(place).whole()) continue;
    const IndexedDataset& dataset = *evaluated_[place];
    if (const auto same = trained.find(dataset.fingerprint()); same != trained.end()) {
      throw Error(
          "{} in `data.validation_paths` is the dataset {}, which the run trains on; take it out, and let "
          "`data.split` hold a part of it out",
          data.evaluated(place).path(), same->second);
    }
    if (dataset.TokensIn({0, dataset.sequences()}) < 2)
      throw Error("{} in `data.validation_paths` has fewer than two tokens", dataset.prefix());
  }
}

void Corpus::FindTokenizer() {
  std::vector<std::shared_ptr<const IndexedDataset>> all = datasets_;
  // Those that the blend does not share.
  std::ranges::copy_if(
      evaluated_, std::back_inserter(all),
      [own = std::set(all.begin(), all.end())](const auto& one) { return !own.contains(one); });
  std::string first;
  for (const auto& dataset : all) {
    const std::optional<TokenizerRecord> record = ReadTokenizerRecord(*dataset);
    if (!record) continue;
    if (!tokenizer_) {
      tokenizer_ = record;
      first = dataset->prefix();
    } else if (record->fingerprint != tokenizer_->fingerprint) {
      throw Error(
          "the blend mixes tokenizers, so an id would stand for two things: {} was made with {}, and {} with "
          "{}; tokenize all its text with one",
          first, tokenizer_->name, dataset->prefix(), record->name);
    }
  }
}

void Corpus::CheckSplit(Split split, const Leg& leg) const {
  for (size_t place = 0; leg.requested > 0 && place < leg.sources.size(); ++place) {
    const Source& source = leg.sources[place];
    if (source.tokens >= 2 || (leg.weighted && source.weight == 0)) continue;
    const std::shared_ptr<const IndexedDataset> opened = DatasetOf(source);
    const IndexedDataset& dataset = *opened;
    dataset.CheckLayout();
    throw Error(
        "the {} split of {} {}: `data.split` = [{}] gives it {} of the {} sequences; raise its share{}",
        SplitName(split), dataset.prefix(), source.tokens == 0 ? "is empty" : "has only one token",
        fmt::join(plan_->data().split(), ", "), source.sequences.size(), FormatCount(dataset.sequences()),
        split == Split::kTrain ? " or add documents" : ", add documents, or turn evaluation off");
  }
}

Leg Corpus::FirstLeg(Split split) const {
  const pb::Data& data = plan_->data();
  const int index = static_cast<int>(split);
  Leg leg{.seq_length = plan_->training().seq_length(),
          .seed = data.seed(),
          .weighted = !data.weights().empty(),
          .cyclic = data.cyclic(),
          .requested = index < data.requested_samples_size()
                           ? static_cast<int64_t>(data.requested_samples(index))
                           : 0};
  const std::vector<double> shares(data.split().begin(), data.split().end());
  for (const auto& dataset : datasets_) {
    const Range sequences = SplitRange(shares, split, dataset->sequences());
    const int64_t tokens = dataset->TokensIn(sequences);
    const int64_t windows = std::max<int64_t>(tokens - 1, 0) / leg.seq_length;
    const auto place = static_cast<int>(leg.sources.size());
    leg.sources.push_back({.path = data.paths(place),
                           .fingerprint = dataset->fingerprint(),
                           .sequences = sequences,
                           .tokens = tokens,
                           .weight = leg.weighted ? data.weights(place) : static_cast<double>(windows)});
  }
  return leg;
}

std::vector<Leg> Corpus::HeldOutLegs(Split split) const {
  const pb::Data& data = plan_->data();
  const Leg blend = FirstLeg(split);
  if (blend.requested == 0) return {};
  if (!EvaluatesBySource()) return {blend};
  const std::vector<double> shares(data.split().begin(), data.split().end());
  const bool has_share = static_cast<size_t>(split) < shares.size() && shares[static_cast<size_t>(split)] > 0;
  std::vector<Leg> legs;
  for (int place = 0; place < data.evaluated_size(); ++place) {
    const bool is_whole = data.evaluated(place).whole();
    if (is_whole ? split != Split::kValidation : !has_share) continue;
    const IndexedDataset& dataset = *evaluated_[place];
    const Range sequences =
        is_whole ? Range{0, dataset.sequences()} : SplitRange(shares, split, dataset.sequences());
    legs.push_back({.seq_length = blend.seq_length,
                    .seed = blend.seed,
                    .requested = blend.requested,
                    .sources = {{.path = data.evaluated(place).path(),
                                 .fingerprint = dataset.fingerprint(),
                                 .sequences = sequences,
                                 .tokens = dataset.TokensIn(sequences)}}});
  }
  return legs;
}

std::shared_ptr<const IndexedDataset> Corpus::DatasetOf(const Source& source) const {
  std::shared_ptr<const IndexedDataset> found;
  for (int place = 0; place < std::ssize(datasets_); ++place) {
    if (datasets_[place]->fingerprint() != source.fingerprint) continue;
    if (!found || plan_->data().paths(place) == source.path) found = datasets_[place];
  }
  for (size_t place = 0; !found && place < evaluated_.size(); ++place) {
    if (evaluated_[place]->fingerprint() == source.fingerprint) found = evaluated_[place];
  }
  if (!found)
    found = std::make_shared<const IndexedDataset>(ExpandPath(source.path).string(),
                                                   IndexedDataset::Check::kSizes);
  if (found->fingerprint() != source.fingerprint || source.sequences.end > found->sequences() ||
      found->TokensIn(source.sequences) != source.tokens)
    throw Error("{} is no longer the dataset that the run read", source.path);
  return found;
}

uint64_t Corpus::Fingerprint() const {
  pb::Data settings = plan_->data();
  settings.clear_paths();
  settings.clear_evaluated();
  uint64_t hash = Hash(fmt::format("{} {} {}", plan_->training().seq_length(), plan_->training().vocab(),
                                   settings.SerializeAsString()));
  for (const auto& dataset : datasets_) hash = Hash(dataset->fingerprint(), hash);
  for (const auto& dataset : evaluated_) hash = Hash(dataset->fingerprint(), hash);
  return hash;
}

std::vector<std::string> Corpus::CheckEndToken() const {
  constexpr int64_t kMostSequences = 256;
  const pb::Data& data = plan_->data();
  std::vector<std::string> warnings;
  if (!data.has_end_token()) return warnings;
  for (const auto& dataset : datasets_) {
    // From the last, which ends a document even where documents are cut into sentences.
    std::vector<int64_t> ends;
    const int64_t first = std::max<int64_t>(dataset->sequences() - kMostSequences, 0);
    for (int64_t sequence = dataset->sequences(); sequence > first; --sequence) {
      if (dataset->Length(sequence - 1) > 0)
        dataset->ReadUnchecked(dataset->Start(sequence) - 1, {&ends.emplace_back(), 1});
    }
    if (ends.empty() || std::ranges::count(ends, int64_t{data.end_token()}) > 0) continue;
    warnings.push_back(fmt::format("warning: `data.documents.end_token` is {}, but {} ends with {}",
                                   data.end_token(), dataset->prefix(), ends.front()));
  }
  return warnings;
}

}  // namespace mplan
