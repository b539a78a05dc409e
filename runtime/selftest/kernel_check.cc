#include "runtime/selftest/kernel_check.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include "runtime/selftest/kernels/coverage.h"
#include "support/error.h"

namespace mplan {
namespace {

std::string Judge(Device& gpu, const KernelCheck& check, pb::DType type) {
  try {
    Case c(type);
    check.build(c);
    return check.judge(gpu, c);
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

KernelFindings CheckKernels(Device& gpu, Progress& progress) {
  // The references are small, and every rank of the node runs them at once. More threads would only spin.
  at::set_num_threads(1);
  const std::vector<KernelCheck> checks = KernelChecks();
  KernelFindings findings;
  if (const std::vector<std::string> missing = Uncovered(checks); !missing.empty()) {
    findings.faults.push_back(
        fmt::format("the self-test has no case for {}, which is a fault in mrun", fmt::join(missing, ", ")));
  }
  int cases = 0;
  std::vector<std::string_view> left_out;
  for (const KernelCheck& check : checks) {
    if (!CanRun(check)) {
      left_out.push_back(check.name);
      continue;
    }
    for (const pb::DType type : check.types) {
      const std::string name = fmt::format("{} in {}", check.name, DTypeName(type));
      progress.Enter({.activity = "checking the " + name});
      std::string fault = Judge(gpu, check, type);
      fault.erase(fault.find_last_not_of(". ") + 1);
      if (!fault.empty()) findings.faults.push_back(fmt::format("{}: {}", name, fault));
      ++cases;
    }
  }
  findings.summary = fmt::format("{} kernel cases", cases);
  if (!left_out.empty())
    findings.summary += fmt::format(" (this card or build lacks {})", fmt::join(left_out, ", "));
  return findings;
}

}  // namespace mplan
