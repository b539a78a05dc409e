#pragma once

#include "schema/plan.pb.h"

namespace mplan {

// Fills in, from its config, what a plan from before `Plan.keys` lacks.
void UpgradePlan(pb::Plan& plan);

}  // namespace mplan
