// Megatron's sample order depends on how NumPy shuffles and adds. These give the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace mplan {

// Uniform in [0, limit], for a limit above zero.
inline uint64_t DrawUpTo(uint64_t limit, std::mt19937& generator) {
  const uint64_t mask = ~uint64_t{0} >> std::countl_zero(limit);
  while (true) {
    uint64_t bits = generator();
    if (limit > UINT32_MAX) bits = bits << 32 | generator();
    if ((bits & mask) <= limit) return bits & mask;
  }
}

// As numpy.random.RandomState.shuffle.
template <typename T>
void Shuffle(std::span<T> values, std::mt19937& generator) {
  // Each swap in a large array misses the cache, so partners are drawn and fetched ahead.
  std::array<uint64_t, 64> partners{};
  for (uint64_t left = values.size(); left > 1;) {
    const uint64_t count = std::min<uint64_t>(partners.size(), left - 1);
    for (uint64_t i = 0; i < count; ++i) {
      partners[i] = DrawUpTo(left - 1 - i, generator);
      __builtin_prefetch(&values[partners[i]]);
    }
    for (uint64_t i = 0; i < count; ++i) std::swap(values[--left], values[partners[i]]);
  }
}

// As values / numpy.sum(values).
std::vector<double> Normalize(std::span<const double> values);

}  // namespace mplan
