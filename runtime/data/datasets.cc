#include "runtime/data/datasets.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>
#include <utility>

#include "runtime/data/expand_path.h"
#include "runtime/data/samples/blended_samples.h"
#include "runtime/data/samples/cyclic_samples.h"
#include "runtime/data/samples/numpy_rules.h"
#include "runtime/data/samples/shuffled_samples.h"
#include "runtime/data/samples/synthetic_samples.h"
#include "runtime/data/split.h"
#include "schema/plan_file.h"
#include "schema/units.h"

namespace mplan {
namespace {

// Megatron builds each component of a weighted blend this much longer than its share.
constexpr double kBlendMargin = 1 + 0.005;

int64_t CeilTimes(int64_t count, double factor) {
  return static_cast<int64_t>(std::ceil(static_cast<double>(count) * factor));
}

std::span<const double> AsSpan(const google::protobuf::RepeatedField<double>& values) {
  return {values.data(), static_cast<size_t>(values.size())};
}

void CheckWeights(const google::protobuf::RepeatedField<double>& weights, std::string_view key) {
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (!std::isfinite(sum) || sum <= 0 ||
      std::ranges::any_of(weights, [](double weight) { return weight < 0; })) {
    throw Error("`{}` is [{}]; it needs a number above zero, and none below", key, fmt::join(weights, ", "));
  }
}

// The datasets that a plan names, from which it builds each split's samples.
class Corpus {
 public:
  explicit Corpus(const pb::Plan& plan);

  // Adds a line for each dataset to the summary.
  std::unique_ptr<Samples> Open(Split split, std::vector<std::string>& summary) const;
  uint64_t Fingerprint() const;
  // Adds a line for each dataset whose sequences do not seem to end with the plan's end token.
  void CheckEndToken(std::vector<std::string>& summary) const;

 private:
  int64_t Requested(Split split) const;
  Range Sequences(size_t dataset, Split split) const;
  std::unique_ptr<Samples> OpenOne(size_t dataset, Split split, int64_t requested) const;
  std::unique_ptr<BlendedSamples> BlendByWeight(Split split) const;
  std::unique_ptr<BlendedSamples> BlendByLength(Split split) const;
  std::string Describe(size_t dataset, Split split, int64_t used_samples) const;

  const pb::Data* data_;
  SampleFormat format_;
  std::vector<std::shared_ptr<const IndexedDataset>> datasets_;
};

Corpus::Corpus(const pb::Plan& plan)
    : data_(&plan.data()),
      format_{.seq_length = plan.training().seq_length(),
              .vocab = plan.training().vocab(),
              .seed = data_->seed()} {
  if (data_->paths().empty()) return;
  if (data_->paths_size() > UINT16_MAX) {  // A blend keeps each sample's dataset in two bytes.
    throw Error("`data.paths` names {} datasets, and the limit is {}; merge some",
                FormatCount(data_->paths_size()), FormatCount(UINT16_MAX));
  }
  CheckWeights(data_->split(), "data.split");
  if (!data_->weights().empty()) {
    if (data_->weights_size() != data_->paths_size()) {
      throw Error("`data.weights` has {} entries and `data.paths` has {}; give one weight a path",
                  data_->weights_size(), data_->paths_size());
    }
    CheckWeights(data_->weights(), "data.weights");
  }
  for (const std::string& path : data_->paths()) {
    datasets_.push_back(std::make_shared<const IndexedDataset>(ExpandPath(path).string()));
  }
}

int64_t Corpus::Requested(Split split) const {
  const int index = static_cast<int>(split);
  return index < data_->requested_samples_size() ? static_cast<int64_t>(data_->requested_samples(index)) : 0;
}

Range Corpus::Sequences(size_t dataset, Split split) const {
  return SplitRange(AsSpan(data_->split()), split, datasets_[dataset]->sequences());
}

std::unique_ptr<Samples> Corpus::OpenOne(size_t dataset, Split split, int64_t requested) const {
  const IndexedDataset& source = *datasets_[dataset];
  const Range sequences = Sequences(dataset, split);
  if (const int64_t tokens = source.TokensIn(sequences); tokens < 2) {
    throw Error(
        "the {} split of {} {}: `data.split` = [{}] gives it {} of the {} sequences; raise its share{}",
        SplitName(split), source.prefix(), tokens == 0 ? "is empty" : "has only one token",
        fmt::join(data_->split(), ", "), sequences.size(), FormatCount(source.sequences()),
        split == Split::kTrain ? " or add documents" : ", add documents, or turn evaluation off");
  }
  try {
    return std::make_unique<ShuffledSamples>(datasets_[dataset], sequences, format_, requested);
  } catch (const std::bad_alloc&) {
    throw Error("out of memory while ordering the samples ({}); ask for more host memory or train for less",
                Describe(dataset, split, requested));
  }
}

std::unique_ptr<BlendedSamples> Corpus::BlendByWeight(Split split) const {
  const std::vector<double> shares = Normalize(AsSpan(data_->weights()));
  std::vector<std::unique_ptr<Samples>> components(datasets_.size());
  int64_t size = 0;
  for (size_t dataset = 0; dataset < datasets_.size(); ++dataset) {
    const int64_t samples = CeilTimes(Requested(split), shares[dataset]);
    if (samples > 0) components[dataset] = OpenOne(dataset, split, CeilTimes(samples, kBlendMargin));
    size += samples;
  }
  return std::make_unique<BlendedSamples>(std::move(components), shares, size);
}

std::unique_ptr<BlendedSamples> Corpus::BlendByLength(Split split) const {
  std::vector<std::unique_ptr<Samples>> components;
  std::vector<double> lengths;
  int64_t available = 0;
  for (size_t dataset = 0; dataset < datasets_.size(); ++dataset) {
    const int64_t length = components.emplace_back(OpenOne(dataset, split, 0))->size();
    lengths.push_back(static_cast<double>(length));
    available += length;
  }
  if (available < Requested(split)) {
    throw Error(
        "the run needs {} {} samples, and one epoch of {} holds {}: a blend without weights never repeats; "
        "set `data.weights`, or use fewer samples",
        FormatCount(Requested(split)), SplitName(split), fmt::join(data_->paths(), ", "),
        FormatCount(available));
  }
  return std::make_unique<BlendedSamples>(std::move(components), lengths, Requested(split));
}

std::string Corpus::Describe(size_t dataset, Split split, int64_t used_samples) const {
  const int64_t tokens = datasets_[dataset]->TokensIn(Sequences(dataset, split));
  const double epochs = static_cast<double>(used_samples * format_.seq_length) /
                        static_cast<double>(std::max<int64_t>(tokens, 1));
  return fmt::format("{} data: {}, {} tokens, {} epochs", SplitName(split), datasets_[dataset]->prefix(),
                     FormatCount(tokens),
                     epochs < 0.1 ? fmt::format("{:.2g}", epochs) : fmt::format("{:.2f}", epochs));
}

std::unique_ptr<Samples> Corpus::Open(Split split, std::vector<std::string>& summary) const {
  const int64_t requested = Requested(split);
  if (requested == 0) return nullptr;
  if (datasets_.empty()) return std::make_unique<SyntheticSamples>(format_, split, requested);
  if (datasets_.size() == 1 && data_->weights().empty()) {
    summary.push_back(Describe(0, split, requested));
    return OpenOne(0, split, requested);
  }
  auto blend = data_->weights().empty() ? BlendByLength(split) : BlendByWeight(split);
  for (size_t dataset = 0; dataset < datasets_.size(); ++dataset) {
    summary.push_back(Describe(dataset, split, blend->TakenBefore(requested, dataset)));
  }
  return blend;
}

uint64_t Corpus::Fingerprint() const {
  pb::Data settings = *data_;
  settings.clear_paths();
  uint64_t hash =
      Hash(fmt::format("{} {} {}", format_.seq_length, format_.vocab, settings.SerializeAsString()));
  for (const auto& dataset : datasets_)
    hash = Hash(std::to_string(dataset->Fingerprint(format_.vocab)), hash);
  return hash;
}

void Corpus::CheckEndToken(std::vector<std::string>& summary) const {
  constexpr int64_t kMostSequences = 256;
  if (!data_->has_end_token()) return;
  for (const auto& dataset : datasets_) {
    // From the last, which ends a document even where documents are cut into sentences.
    std::vector<int64_t> ends;
    const int64_t first = std::max<int64_t>(dataset->sequences() - kMostSequences, 0);
    for (int64_t sequence = dataset->sequences(); sequence > first; --sequence) {
      if (dataset->Length(sequence - 1) > 0)
        dataset->ReadUnchecked(dataset->Start(sequence) - 1, {&ends.emplace_back(), 1});
    }
    if (ends.empty() || std::ranges::count(ends, int64_t{data_->end_token()}) > 0) continue;
    summary.push_back(fmt::format("warning: `data.documents.end_token` is {}, but {} ends with {}",
                                  data_->end_token(), dataset->prefix(), ends.front()));
  }
}

}  // namespace

Datasets OpenDatasets(const pb::Plan& plan) {
  const Corpus corpus(plan);
  Datasets datasets;
  // First, since it notices most wrong vocabularies before any time goes into shuffling.
  datasets.fingerprint = corpus.Fingerprint();
  datasets.train = corpus.Open(Split::kTrain, datasets.summary);
  datasets.validation = corpus.Open(Split::kValidation, datasets.summary);
  datasets.test = corpus.Open(Split::kTest, datasets.summary);
  for (std::unique_ptr<Samples>* split : {&datasets.train, &datasets.validation, &datasets.test}) {
    if (plan.data().cyclic() && *split) *split = std::make_unique<CyclicSamples>(std::move(*split));
  }
  corpus.CheckEndToken(datasets.summary);
  if (plan.data().paths().empty()) {
    datasets.summary.emplace_back("data: synthetic random tokens, because `data.paths` is not set");
  }
  return datasets;
}

}  // namespace mplan
