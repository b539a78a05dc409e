#pragma once

#include <cstdint>
#include <vector>

#include "compiler/cost/pipeline_time.h"

namespace mplan {

// For each of `moments` equal parts of a step, the most bytes of the arena that hold something still needed.
std::vector<int64_t> LiveBytes(const pb::Program& program, const RankTime& timeline, double step_seconds,
                               int moments);

}  // namespace mplan
