#pragma once

#include "schema/plan.pb.h"

namespace mplan {

// Throws unless the plan's bytes, parameters, tokens and seconds can be added up and converted.
void CheckTotalBounds(const pb::Plan& plan);

}  // namespace mplan
