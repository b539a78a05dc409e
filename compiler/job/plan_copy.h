// A job runs a copy of its plan, so that compiling again changes no job that is queued or will be requeued.
// The script cannot carry it: Slurm takes 4 MB by default, and a plan may have more.
#pragma once

#include <filesystem>
#include <string>

#include "schema/plan.pb.h"

namespace mplan {

struct PlanCopy {
  std::filesystem::path path;  // Absolute, and named after the bytes, so that no other plan gets it.
  std::string bytes;           // Without the values of `job.environment`, which the script exports.
};

// In a hidden folder inside `folder`, or inside the working folder if `folder` cannot be written.
PlanCopy CopyForJob(pb::Plan plan, const std::filesystem::path& folder);

void Store(const PlanCopy& copy);

}  // namespace mplan
