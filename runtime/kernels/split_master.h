// An fp32 master weight as its bf16 weight and a 16-bit remainder, which together keep every bit. For that,
// ties round away from zero: rounding to even would need one remainder more than 16 bits can hold.
#pragma once

#include <cstdint>
#include <cstring>

#include "runtime/kernels/portable.h"

namespace mplan {

struct SplitMaster {
  float weight;  // bf16 holds it exactly.
  int16_t remainder;
};

MPLAN_PORTABLE SplitMaster Split(float master) {
  constexpr uint32_t kMagnitude = 0x7FFFFFFF;
  constexpr uint32_t kInfinity = 0x7F800000;
  constexpr uint32_t kNan = 0x7FC00000;
  uint32_t bits = 0;
  memcpy(&bits, &master, sizeof bits);
  // Rounding would turn some NaNs into zero.
  if ((bits & kMagnitude) > kInfinity) bits = kNan;
  const uint32_t rounded = (bits + 0x8000) & 0xFFFF0000;
  SplitMaster split = {0, static_cast<int16_t>(bits)};
  memcpy(&split.weight, &rounded, sizeof rounded);
  return split;
}

MPLAN_PORTABLE float Join(float weight, int16_t remainder) {
  uint32_t bits = 0;
  memcpy(&bits, &weight, sizeof bits);
  bits += remainder;
  memcpy(&weight, &bits, sizeof bits);
  return weight;
}

}  // namespace mplan
