#pragma once

#include "runtime/comm/collectives.h"
#include "schema/traffic.h"

namespace mplan {

// Times the groups of one rank. All groups of a family work at once, as in a step.
class LinkTester {
 public:
  // `memory` is on the device, and has MemoryBytes for the largest test.
  LinkTester(const Rank& rank, Device& device, Collectives& collectives, std::byte* memory)
      : rank_(rank), device_(device), collectives_(collectives), memory_(memory) {}

  static int64_t MemoryBytes(const Rank& rank, int64_t bytes);

  // The bus bandwidth with an operand of about that size. All members call it.
  double BytesPerSecond(pb::Axis axis, const LinkTest& test, const Traffic& traffic, int64_t bytes) const;

 private:
  Kernel Bind(pb::Axis axis, const LinkTest& test, const Traffic& traffic, int64_t bytes) const;

  const Rank& rank_;
  Device& device_;
  Collectives& collectives_;
  std::byte* memory_;
};

}  // namespace mplan
