#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/data/samples/samples.h"

namespace mplan {

// Interleaves datasets as Megatron does: each sample comes from the component that is furthest
// behind its share.
class BlendedSamples final : public Samples {
 public:
  // Ends before `size` if a component runs out.
  BlendedSamples(std::vector<std::unique_ptr<Samples>> components, std::span<const double> weights,
                 int64_t size);

  int64_t size() const override { return std::ssize(choices_); }
  void Read(int64_t index, std::span<int32_t> tokens) const override;
  int32_t DatasetOf(int64_t index) const override { return choices_.at(index); }

  // How many of the samples before `index` come from a component.
  int64_t TakenBefore(int64_t index, size_t component) const;

 private:
  // Counting on from the nearest tally spares a table of each sample's place in its component.
  static constexpr int64_t kTallyInterval = 8192;

  std::vector<std::unique_ptr<Samples>> components_;
  std::vector<uint16_t> choices_;             // Each sample's component.
  std::vector<std::vector<double>> tallies_;  // What each had given before every kTallyInterval-th sample.
};

}  // namespace mplan
