#pragma once

#include <filesystem>

#include "runtime/checkpoint/weight_source.h"
#include "schema/plan.pb.h"

namespace mplan {

// Throws if the weights at `path` have a padding token and the plan's config does not speak of one. No shape
// shows that omission, and the row is often zero, so that its gradient would swamp all others in the
// clipping.
void RequirePadTokenChoice(const pb::Plan& plan, const WeightSource& source,
                           const std::filesystem::path& path);

}  // namespace mplan
