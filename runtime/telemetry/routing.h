#pragma once

#include <span>

#include "runtime/telemetry/telemetry.h"
#include "schema/plan.pb.h"

namespace mplan {

// `totals` is the content of Program.router_totals after a step whose global batch had so many tokens.
RoutingRecord SummariseRouting(const pb::Routing& routing, std::span<const float> totals, double tokens,
                               int expert_ranks = 1);

}  // namespace mplan
