#pragma once

#include <cstdint>
#include <cstring>

#include "runtime/kernels/portable.h"

namespace mplan {

// A checksum is the sum of these terms, so threads and ranks may add their parts in any order. The factor is
// odd, so any change to one value changes the sum. Conversions disagree on a NaN's bits.
MPLAN_PORTABLE uint64_t ChecksumTerm(float value, int64_t column) {
  constexpr uint32_t kMagnitude = 0x7FFFFFFF;
  constexpr uint32_t kInfinity = 0x7F800000;
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  if ((bits & kMagnitude) > kInfinity) bits = kMagnitude;
  return uint64_t{bits} * (2 * static_cast<uint32_t>(column) + 1);
}

// The terms of a bf16 weight and of its remainder (split_master.h) add up to that of their master.
MPLAN_PORTABLE uint64_t RemainderTerm(int16_t remainder, int64_t column) {
  return static_cast<uint64_t>(int64_t{remainder}) * (2 * static_cast<uint32_t>(column) + 1);
}

}  // namespace mplan
