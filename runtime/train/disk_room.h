// Whether the disk can take a run's saves, asked before steps are spent on them.
#pragma once

#include <cstdint>
#include <filesystem>

#include "schema/plan.pb.h"

namespace mplan {

// Throws unless there is room for the checkpoints that replace each other, with the one being written.
// `passing` of those are there already. It warns if those that stay for good will fill the disk later.
void RequireRoomForRun(const pb::Plan& plan, const std::filesystem::path& folder, int64_t step,
                       int64_t last_step, int64_t passing);

void RequireRoomForOne(const pb::Plan& plan, const std::filesystem::path& folder);

}  // namespace mplan
