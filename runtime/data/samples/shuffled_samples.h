#pragma once

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "runtime/data/indexed_dataset.h"
#include "runtime/data/samples/samples.h"

namespace mplan {

// One dataset's samples in Megatron's order: the sequences of some epochs are shuffled and joined
// into one stream, which is cut into windows, and the windows are shuffled again.
class ShuffledSamples final : public Samples {
 public:
  // Takes the fewest epochs, and at least one, that hold the requested samples. The sequences must
  // hold two tokens or more.
  ShuffledSamples(std::shared_ptr<const IndexedDataset> dataset, Range sequences, const SampleFormat& format,
                  int64_t requested);

  int64_t size() const override;
  void Read(int64_t index, std::span<int32_t> tokens) const override;

 private:
  // A sample finds its sequence from the nearest landmark, which spares a table of all windows.
  static constexpr int64_t kLandmarkInterval = 16;

  void PlaceLandmarks();
  int64_t SequenceAt(int64_t place) const { return first_sequence_ + order_[place]; }

  std::shared_ptr<const IndexedDataset> dataset_;
  int64_t first_sequence_;
  SampleFormat format_;
  std::vector<uint32_t> order_;     // The stream's sequences, counted from the first.
  std::vector<int64_t> landmarks_;  // The stream's tokens before every kLandmarkInterval-th of them.
  std::variant<std::vector<uint32_t>, std::vector<uint64_t>> windows_;  // Of each sample.
};

}  // namespace mplan
