#pragma once

#include "runtime/selftest/kernels/compare.h"

namespace mplan {

// The weights are of all members of the context axis.
struct DeltaNetCase {
  int64_t batch = 0;
  int64_t length = 0;
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = key_size;
  uint64_t document_length = 0;  // The mean. 0: no documents.
  int64_t taps = 4;
  float a_log = -3;  // The mean. The state then outlasts a chunk in some heads, and not in others.
};

void AddBothDeltaNets(Case& c, const DeltaNetCase& size);
std::string DeltaNetFaults(Device& gpu, const Case& c);

}  // namespace mplan
