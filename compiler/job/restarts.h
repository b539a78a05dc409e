// The parts of a Slurm script that keep a run going through faults.
#pragma once

#include <string>
#include <string_view>

#include "schema/plan.pb.h"

namespace mplan {

// Commands that list the job's nodes, and with spares choose among them.
std::string ChooseNodes(const pb::Plan& plan);

// The words that give srun those nodes, each after a space. None without spares.
std::string_view Placement(const pb::Plan& plan);

// Commands that run `command` under `srun`, start it again after a fault, and requeue the job if that may
// help. They call the script's `draw_secret`, and on several nodes its `find_master`.
std::string RunAndRestart(const pb::Plan& plan, std::string_view srun);

}  // namespace mplan
