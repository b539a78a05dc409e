#include "compiler/job/plan_copy.h"

#include <unistd.h>

#include "schema/output_file.h"
#include "schema/phases.h"
#include "schema/plan_file.h"
#include "schema/secrets.h"
#include "support/error.h"
#include "support/files.h"
#include "support/hash.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFolderName = ".mplan-jobs";

bool CanHoldCopies(const fs::path& folder) {
  std::error_code ignored;
  const fs::path copies = folder / kFolderName;
  return access((exists(copies, ignored) ? copies : folder).c_str(), W_OK) == 0;
}

}  // namespace

PlanCopy CopyForJob(pb::Plan plan, const fs::path& folder) {
  for (pb::Plan* phase : PhasesOf(&plan)) {
    for (std::string& assignment : *phase->mutable_job()->mutable_environment())
      assignment = Masked(assignment);
  }
  PlanCopy copy{.bytes = EncodePlan(plan)};
  copy.path = (CanHoldCopies(folder) ? folder : fs::current_path()) / kFolderName /
              fmt::format("{:016x}.pb", Hash(copy.bytes));
  return copy;
}

void Store(const PlanCopy& copy) {
  // A job may be reading it.
  if (ReadPart(copy.path, 0, copy.bytes.size() + 1) == copy.bytes) return;
  std::error_code failure;
  create_directory(copy.path.parent_path(), failure);
  if (failure) {
    throw Error("cannot create {}, for the job's copy of its plan: {}", copy.path.parent_path().string(),
                failure.message());
  }
  SaveFile(copy.bytes, copy.path);
}

}  // namespace mplan
