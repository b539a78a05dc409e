// The reports of a run, phase by phase.
#pragma once

#include <functional>
#include <string>

#include "schema/plan.pb.h"

namespace mplan {

// Each phase's text under its heading, or only the text of a run without phases.
std::string ForEachPhase(const pb::Plan& run, const std::function<std::string(const pb::Plan&)>& describe);

// With the whole run's steps and time at the end.
std::string ExplainPhases(const pb::Plan& run);

// The first phase's object, with the whole run's steps and time, and each phase's in `phases`.
std::string ExplainPhasesAsJson(const pb::Plan& run);

std::string ComparePhases(const pb::Plan& before, const pb::Plan& after);

}  // namespace mplan
