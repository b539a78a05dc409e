#pragma once

#include <string>
#include <vector>

#include "compiler/job/script.h"

namespace mplan {

// Prints the self-test's job script, and stores its plans.
int RunSelftest(const std::vector<std::string>& overrides, ScriptOptions options);

}  // namespace mplan
