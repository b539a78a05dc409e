#include "runtime/data/samples/cyclic_samples.h"

#include <numeric>
#include <random>
#include <utility>

#include "schema/units.h"

namespace mplan {
namespace {

// Beyond this many samples, the remainder of one 32-bit draw would be visibly uneven.
constexpr uint64_t kMostForOneDraw = UINT32_MAX / 20;

}  // namespace

CyclicSamples::CyclicSamples(std::unique_ptr<Samples> samples) : samples_(std::move(samples)) {
  if (samples_->size() > UINT32_MAX) {
    throw Error(R"(a split of {} samples is too long to shuffle again; set `data.order` to "single")",
                FormatCount(samples_->size()));
  }
  order_.resize(samples_->size());
  std::iota(order_.begin(), order_.end(), 0);
  std::mt19937 generator(0);  // Megatron's seed, whatever the run's.
  for (size_t i = 0; i + 1 < order_.size(); ++i) {
    uint64_t bits = generator();
    if (order_.size() >= kMostForOneDraw) bits = bits << 32 | generator();
    std::swap(order_[i], order_[i + bits % (order_.size() - i)]);
  }
}

void CyclicSamples::Read(int64_t index, std::span<int32_t> tokens) const {
  CheckSampleIndex(*this, index);
  samples_->Read(order_[index], tokens);
}

}  // namespace mplan
