#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "runtime/data/samples/samples.h"
#include "runtime/data/samples/table.h"

namespace mplan {

// Other samples in the order of Megatron's cyclic loader: PyTorch's random permutation for seed 0.
class CyclicSamples final : public Samples {
 public:
  // One array of u32.
  static void Order(int64_t size, TableWriter& table);

  CyclicSamples(std::unique_ptr<Samples> samples, Table table);

  int64_t size() const override { return samples_->size(); }
  void Read(int64_t index, std::span<int32_t> tokens) const override;
  int32_t DatasetOf(int64_t index) const override { return samples_->DatasetOf(table_.At(order_, index)); }
  SampleOrigin OriginOf(int64_t index) const override { return samples_->OriginOf(table_.At(order_, index)); }

 private:
  std::unique_ptr<Samples> samples_;
  Table table_;
  std::span<const uint32_t> order_;
};

}  // namespace mplan
