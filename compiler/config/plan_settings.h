#pragma once

#include "compiler/config/spec.h"
#include "schema/plan.pb.h"

namespace mplan {

// What a valid spec's plan says of training, optimizer, data, logging, checkpoints, capture and job.
pb::Plan PlanSettings(const Spec& spec);

}  // namespace mplan
