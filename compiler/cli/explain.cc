#include <fmt/format.h>

#include "compiler/cli/commands.h"
#include "compiler/cli/planning.h"
#include "compiler/report/phases.h"
#include "compiler/report/report.h"
#include "schema/output_file.h"
#include "schema/phases.h"
#include "support/error.h"
#include "support/files.h"

namespace mplan {

int RunExplain(const ConfigSource& source, const ExplainOptions& options) {
  const Output page{"--html", options.html, options.force};
  const Output trace{"--trace", options.trace, options.force};
  RequireDistinct(page, trace);
  RequireReplaceable(page, Seal::kPage);
  RequireReplaceable(trace, Seal::kPredictedTrace);
  std::optional<pb::Plan> plan = LoadVerified(source);
  if (!plan) return kExitFailed;
  if (!options.phase.empty() || !options.html.empty() || !options.trace.empty())
    plan = OnePhase(*plan, options.phase, options.html.empty() ? "--trace" : "--html");
  if (plan->has_phase()) {
    fmt::print("{}", options.as_json ? ExplainPhasesAsJson(*plan) : ExplainPhases(*plan));
    return 0;
  }
  const Prediction prediction = Predict(*plan);
  if (!options.html.empty()) SaveFile(Sealed(ExplainAsHtml(*plan, prediction), Seal::kPage), page.path);
  if (!options.trace.empty())
    SaveFile(Sealed(AsTrace(*plan, prediction.step), Seal::kPredictedTrace), trace.path);
  fmt::print("{}", options.as_json ? ExplainAsJson(*plan, prediction) : Explain(*plan, prediction));
  return 0;
}

int RunDiff(const ConfigSource& first, const std::string& second) {
  if (second.empty() && first.overrides.empty()) {
    fmt::print(stderr, "mplan: error: diff needs a second config or plan, or a --set to compare with\n");
    return kExitUsage;
  }
  const std::optional<pb::Plan> before =
      LoadVerified(second.empty() ? ConfigSource{.name = first.name} : first);
  const std::optional<pb::Plan> after =
      LoadVerified({.name = second.empty() ? first.name : second, .overrides = first.overrides});
  if (!before || !after) return kExitFailed;
  fmt::print("{}", ComparePhases(*before, *after));
  return 0;
}

}  // namespace mplan
