#include "compiler/cli/selftest_command.h"

#include "compiler/cli/commands.h"
#include "compiler/selftest/suite.h"
#include "schema/rank.h"
#include "support/error.h"
#include "support/shell_quote.h"

namespace mplan {
namespace {

// As a mount of a config, in which a dollar sign would start a variable.
std::string AsMount(const std::filesystem::path& folder) {
  std::string mount;
  for (const char c : folder.string()) mount.append(c == '$' ? 2 : 1, c);
  return mount;
}

}  // namespace

int RunSelftest(const std::vector<std::string>& overrides, ScriptOptions options) {
  Diagnostics diagnostics;
  std::optional<CompiledSelftest> test = CompileSelftest(overrides, options.no_gpus, diagnostics);
  PrintDiagnostics(diagnostics);
  if (!test) return kExitFailed;

  options.plan = test->plans.front();
  options.command = "selftest";
  options.runs_unscheduled = true;
  options.preamble = fmt::format(R"sh(
# Each run of this script works in a new folder.
set -- --selftest {} --selftest-name "selftest-$(date +%Y%m%d-%H%M%S)-$$" "$@"
)sh",
                                 ShellQuote(test->suite.path.string()));
  test->job.mutable_job()->add_container_mounts(AsMount(test->suite.path.parent_path()));
  // A fault is its result.
  test->job.mutable_job()->clear_restarts();
  test->job.mutable_job()->clear_spare_nodes();
  for (const PlanCopy& plan : test->plans) Store(plan);
  Store(test->suite);
  PrintJobScript(test->job, options);
  if (WorldSize(test->job) == 1) {
    fmt::print(stderr,
               "mplan: note: one rank tests no layout and no link; set `cluster.nodes` and "
               "`cluster.gpus_per_node`\n");
  }
  return 0;
}

}  // namespace mplan
