// The part of a job script that prepares a container, and starts a task in it.
#pragma once

#include <string>
#include <vector>

#include "compiler/job/script.h"

namespace mplan {

bool HasContainer(const pb::Job& job);

// Commands that work out what to mount. They make the folders that the run writes, and list those in the
// array `made`, for the other nodes to make too.
std::string PrepareContainer(const pb::Plan& plan, const ScriptOptions& options);

// The lines of words that stand before a task's program.
std::vector<std::string> EnterContainer(const pb::Job& job, const ScriptOptions& options);

}  // namespace mplan
