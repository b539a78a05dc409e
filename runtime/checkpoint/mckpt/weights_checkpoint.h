#pragma once

#include <filesystem>
#include <string>

#include "runtime/checkpoint/weight_source.h"
#include "schema/plan.pb.h"

namespace mplan {

// Stores the source's weights in fp32, with no optimizer, as step 0 of a folder. `origin` is absolute, or
// empty.
void WriteWeightsCheckpoint(WeightSource& source, pb::DType weight_type, const std::string& origin,
                            const std::filesystem::path& folder);

}  // namespace mplan
