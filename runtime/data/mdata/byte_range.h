// Positions in an input file, as it is stored.
#pragma once

#include <cstdint>

#include "runtime/data/range.h"

namespace mplan {

inline constexpr Range kWholeFile = {.begin = 0, .end = INT64_MAX};

// How far `done` of `all` shares reach into so many bytes.
inline int64_t Interpolate(int64_t bytes, int64_t done, int64_t all) {
  return all <= 0 ? bytes : static_cast<int64_t>(static_cast<__int128>(bytes) * done / all);
}

}  // namespace mplan
