#pragma once

#include <optional>

#include "compiler/config/diagnostics.h"
#include "compiler/job/plan_copy.h"
#include "compiler/selftest/trials.h"

namespace mplan {

struct CompiledSelftest {
  pb::Plan job;                 // What the script asks the scheduler for.
  PlanCopy suite;               // The list of the parts.
  std::vector<PlanCopy> plans;  // Those that it names.
};

// `site` describes the cluster and the job. If it has a fault, that is reported and nothing is returned.
std::optional<CompiledSelftest> CompileSelftest(const Settings& site, bool on_cpus, Diagnostics& diagnostics);

}  // namespace mplan
