#pragma once

#include <string>

#include "compiler/job/plan_copy.h"
#include "schema/plan.pb.h"

namespace mplan {

struct ScriptOptions {
  std::string scheduler = "slurm";  // Or "pbs" or "cobalt".
  PlanCopy plan;
  std::string mrun;  // As the nodes, or the container, find it.
  bool no_gpus = false;
  std::string command = "sbatch";  // Of mplan, which wrote the script.
  std::string preamble;            // Lines of bash that run before anything is started.
  bool runs_unscheduled = false;   // Outside a Slurm job, it starts all ranks on its own machine.
};

// A bash script that asks the scheduler for the plan's nodes and trains there. It passes its own
// arguments on to mrun.
std::string JobScript(const pb::Plan& plan, const ScriptOptions& options);

}  // namespace mplan
