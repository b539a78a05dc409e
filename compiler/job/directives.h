#pragma once

#include <string>

#include "compiler/job/script.h"

namespace mplan {

// That the ranks run on, without the spares.
uint32_t NodeCount(const pb::Plan& plan);

// The #SBATCH, #PBS or #COBALT lines of a job script.
std::string Directives(const pb::Plan& plan, const ScriptOptions& options);

int64_t LimitSeconds(const std::string& limit);

}  // namespace mplan
