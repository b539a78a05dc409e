#include "runtime/data/samples/synthetic_samples.h"

namespace mplan {
namespace {

// Output number `counter` of the SplitMix64 generator that starts at `key`.
uint64_t RandomBits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

SyntheticSamples::SyntheticSamples(const SampleFormat& format, Split split, int64_t size)
    : key_(RandomBits(format.seed, static_cast<uint64_t>(split))), vocab_(format.vocab), size_(size) {}

void SyntheticSamples::Read(int64_t index, std::span<int32_t> tokens) const {
  CheckSampleIndex(*this, index);
  const uint64_t sample_key = RandomBits(key_, index);
  for (size_t i = 0; i < tokens.size(); ++i) {
    tokens[i] = static_cast<int32_t>(((RandomBits(sample_key, i) >> 32) * vocab_) >> 32);
  }
}

}  // namespace mplan
