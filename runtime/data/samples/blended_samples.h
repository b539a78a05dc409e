#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/data/samples/samples.h"
#include "runtime/data/samples/table.h"

namespace mplan {

// Interleaves datasets as Megatron does: each sample comes from the component that is furthest
// behind its share.
class Blend {
 public:
  // Ends before `size` if a component has no more than its `limits` samples.
  static void Order(std::span<const double> weights, std::span<const int64_t> limits, int64_t size,
                    TableWriter& table);

  Blend(Table table, size_t components);

  int64_t size() const { return std::ssize(choices_); }
  size_t ComponentOf(int64_t index) const;
  // How many of the samples before `index` come from a component.
  int64_t TakenBefore(int64_t index, size_t component) const;
  const Table& table() const { return table_; }

 private:
  // Counting on from the nearest tally spares a table of each sample's place in its component.
  static constexpr int64_t kTallyInterval = 8192;

  Table table_;
  int64_t components_;
  std::span<const uint16_t> choices_;  // Each sample's component.
  std::span<const int64_t> tallies_;   // What each had given before every kTallyInterval-th sample.
};

class BlendedSamples final : public Samples {
 public:
  // A component that the blend never chooses may be null.
  BlendedSamples(Blend blend, std::vector<std::unique_ptr<Samples>> components)
      : blend_(std::move(blend)), components_(std::move(components)) {}

  int64_t size() const override { return blend_.size(); }
  void Read(int64_t index, std::span<int32_t> tokens) const override;
  int32_t DatasetOf(int64_t index) const override { return static_cast<int32_t>(blend_.ComponentOf(index)); }
  SampleOrigin OriginOf(int64_t index) const override;

 private:
  // The component that has the sample, and its place there.
  std::pair<const Samples&, int64_t> Find(int64_t index) const;

  Blend blend_;
  std::vector<std::unique_ptr<Samples>> components_;
};

}  // namespace mplan
