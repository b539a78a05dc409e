#include "runtime/data/samples/shuffled_samples.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/data/samples/numpy_rules.h"
#include "schema/units.h"

namespace mplan {
namespace {

struct Epochs {
  int64_t count = 0;
  int64_t windows = 0;
  // A last epoch that the run uses only in part is shuffled apart, so that the earlier ones are
  // seen whole. These count what comes before it, and are zero if it is mixed in.
  int64_t leading_count = 0;
  int64_t leading_windows = 0;
};

Epochs CountEpochs(int64_t tokens, int64_t seq_length, int64_t requested) {
  const auto windows_in = [&](int64_t epochs) { return (epochs * tokens - 1) / seq_length; };
  const int64_t count = CeilDiv(requested * seq_length + 1, tokens);
  Epochs epochs{.count = count, .windows = windows_in(count)};
  const auto most_of_an_epoch = static_cast<int64_t>(0.8 * static_cast<double>(windows_in(1)));
  if (count > 1 && requested - windows_in(count - 1) < most_of_an_epoch) {
    epochs.leading_count = count - 1;
    epochs.leading_windows = windows_in(count - 1);
  }
  return epochs;
}

template <typename T>
void ShuffleInTwoParts(std::vector<T>& values, int64_t leading, std::mt19937& generator) {
  Shuffle(std::span(values).first(leading), generator);
  Shuffle(std::span(values).subspan(leading), generator);
}

}  // namespace

ShuffledSamples::ShuffledSamples(std::shared_ptr<const IndexedDataset> dataset, Range sequences,
                                 const SampleFormat& format, int64_t requested)
    : dataset_(std::move(dataset)), first_sequence_(sequences.begin), format_(format) {
  const Epochs epochs = CountEpochs(dataset_->TokensIn(sequences), format.seq_length, requested);
  std::mt19937 generator(format.seed);

  order_.resize(epochs.count * sequences.size());
  for (auto epoch = order_.begin(); epoch != order_.end(); epoch += sequences.size()) {
    std::iota(epoch, epoch + sequences.size(), uint32_t{0});
  }
  ShuffleInTwoParts(order_, epochs.leading_count * sequences.size(), generator);
  PlaceLandmarks();

  if (epochs.windows > UINT32_MAX) windows_.emplace<std::vector<uint64_t>>();
  std::visit(
      [&]<typename Window>(std::vector<Window>& windows) {
        windows.resize(epochs.windows);
        std::iota(windows.begin(), windows.end(), Window{0});
        ShuffleInTwoParts(windows, epochs.leading_windows, generator);
      },
      windows_);
}

void ShuffledSamples::PlaceLandmarks() {
  landmarks_.reserve(CeilDiv(std::ssize(order_), kLandmarkInterval));
  int64_t tokens = 0;
  for (int64_t place = 0; place < std::ssize(order_); ++place) {
    if (place % kLandmarkInterval == 0) landmarks_.push_back(tokens);
    tokens += dataset_->Length(SequenceAt(place));
  }
}

int64_t ShuffledSamples::size() const {
  return std::visit([](const auto& windows) { return std::ssize(windows); }, windows_);
}

void ShuffledSamples::Read(int64_t index, std::span<int32_t> tokens) const {
  CheckSampleIndex(*this, index);
  const auto window_of = [index](const auto& windows) { return static_cast<int64_t>(windows[index]); };
  const int64_t start = std::visit(window_of, windows_) * format_.seq_length;
  const auto landmark = std::ranges::upper_bound(landmarks_, start) - 1;
  int64_t skip = start - *landmark;
  for (int64_t place = (landmark - landmarks_.begin()) * kLandmarkInterval; !tokens.empty(); ++place) {
    const int64_t sequence = SequenceAt(place);
    const int64_t length = dataset_->Length(sequence);
    if (skip >= length) {
      skip -= length;
      continue;
    }
    const int64_t count = std::min(length - skip, std::ssize(tokens));
    dataset_->Read(dataset_->Start(sequence) + skip, tokens.first(count), format_.vocab);
    tokens = tokens.subspan(count);
    skip = 0;
  }
}

}  // namespace mplan
