#pragma once

#include <cstdint>

namespace mplan {

// When the device passed a labelled point.
struct Stamp {
  uint64_t nanoseconds = 0;
  uint64_t label = 0;
};

// A list that the device appends to. Stamps beyond its capacity are dropped.
struct StampLog {
  uint32_t* count = nullptr;  // On the device.
  Stamp* stamps = nullptr;    // There, or in pinned host memory.
  uint32_t capacity = 0;
};

}  // namespace mplan
