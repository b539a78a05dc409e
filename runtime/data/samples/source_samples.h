#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "runtime/data/indexed_dataset.h"
#include "runtime/data/samples/samples.h"
#include "runtime/data/samples/table.h"

namespace mplan {

// One dataset's samples in one leg, read through the table that source_order.h describes.
class SourceSamples final : public Samples {
 public:
  SourceSamples(std::shared_ptr<const IndexedDataset> dataset, Range sequences, const SampleFormat& format,
                Table table);

  int64_t size() const override { return std::ssize(windows_) + std::ssize(wide_windows_); }
  void Read(int64_t index, std::span<int32_t> tokens) const override;
  SampleOrigin OriginOf(int64_t index) const override;

 private:
  // It gets a sequence, and which of its tokens come next in the sample.
  using Visitor = std::function<void(int64_t sequence, Range tokens)>;

  void VisitSample(int64_t index, const Visitor& visit) const;
  void VisitStream(int64_t start, int64_t count, const Visitor& visit) const;

  std::shared_ptr<const IndexedDataset> dataset_;
  Range sequences_;
  int64_t epoch_tokens_;
  SampleFormat format_;
  Table table_;
  std::span<const uint32_t> order_;
  std::span<const int64_t> landmarks_;
  std::span<const int64_t> part_starts_;
  std::span<const int64_t> part_offsets_;
  std::span<const uint32_t> windows_;
  std::span<const uint64_t> wide_windows_;
  int64_t first_end_;
};

}  // namespace mplan
