// `mrun --selftest`. Each process that the launcher started goes through the same parts, and runs each in a
// child, as an ordinary start of mrun. So a part may fail, crash or hang without ending the job. The process
// with rank 0 judges the parts, and only its status tells the result.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "runtime/cli/options.h"

namespace mplan {

struct SelftestOptions {
  std::filesystem::path suite;
  std::string name;  // Of its new folders. All ranks must be given the same.
  // It touches CUDA, which no process may do before it forks.
  std::function<std::string()> versions;
};

int RunSelftest(const RunOptions& options, const SelftestOptions& selftest);

}  // namespace mplan
