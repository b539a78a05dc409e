#pragma once

#include <cstdint>

#include "runtime/data/samples/samples.h"
#include "runtime/data/split.h"

namespace mplan {

// Uniform random tokens. A sample is a function of the seed, the split and its index alone.
class SyntheticSamples final : public Samples {
 public:
  SyntheticSamples(const SampleFormat& format, Split split, int64_t size);

  int64_t size() const override { return size_; }
  void Read(int64_t index, std::span<int32_t> tokens) const override;

 private:
  uint64_t key_;
  uint64_t vocab_;
  int64_t size_;
};

}  // namespace mplan
