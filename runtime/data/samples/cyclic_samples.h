#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/data/samples/samples.h"

namespace mplan {

// Other samples in the order of Megatron's cyclic loader: PyTorch's random permutation for seed 0.
class CyclicSamples final : public Samples {
 public:
  explicit CyclicSamples(std::unique_ptr<Samples> samples);

  int64_t size() const override { return samples_->size(); }
  void Read(int64_t index, std::span<int32_t> tokens) const override;
  int32_t DatasetOf(int64_t index) const override { return samples_->DatasetOf(order_.at(index)); }

 private:
  std::unique_ptr<Samples> samples_;
  std::vector<uint32_t> order_;
};

}  // namespace mplan
