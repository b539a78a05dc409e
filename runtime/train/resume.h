// Where a run starts: at its folder's newest whole checkpoint, or else at that of `checkpoint.branch_from`,
// or else with the weights of `checkpoint.init_from`, or else with random ones.
#pragma once

#include <memory>
#include <string>

#include "runtime/train/continuation.h"
#include "runtime/train/resources.h"

namespace mplan {

// For rank 0, before anything slow. It takes the folder, if the plan has one, and finds what is
// wrong with the start without reading the weights.
std::unique_ptr<FolderLock> PrepareStart(const pb::Plan& plan, const std::string& host,
                                         const std::string& job);

// All ranks call it, after the set-up block.
Beginning LoadBeginning(const Resources& run);

}  // namespace mplan
