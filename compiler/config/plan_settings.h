#pragma once

#include "compiler/config/spec.h"
#include "schema/plan.pb.h"

namespace mplan {

// The same for "./data/web.bin" as for "data/web".
std::string PlainDatasetPath(const std::string& path);

pb::Target TargetOf(const ClusterSpec& cluster);

// What a valid spec's plan says of target, training, optimizer, data, logging, checkpoints, capture and job.
pb::Plan PlanSettings(const Spec& spec);

}  // namespace mplan
