#pragma once

#include <cstdint>

namespace mplan::gpu {

// Rows that are sorted by expert. Without offsets, all rows are one group.
struct RowGroups {
  const int32_t* offsets = nullptr;
  int count = 1;
  const int32_t* tokens = nullptr;  // With it, an input has a row for each token, and row r is tokens[r].
};

}  // namespace mplan::gpu
