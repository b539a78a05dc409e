#include "compiler/intent.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "compiler/cost/time.h"
#include "compiler/report/report.h"
#include "schema/phases.h"

namespace mplan {
namespace {

constexpr double kExpensiveGpuHours = 10;
constexpr int kTrialMinutes = 10;

constexpr const char* kAddData = "set `data.paths`";
constexpr const char* kMeanRandom = "if random tokens are what you want, set `data.synthetic = true`";

}  // namespace

std::optional<Diagnostic> ReviewIntent(const Config& config, pb::Plan& plan) {
  const CheckpointSpec& checkpoint = config.spec.checkpoint;
  const std::vector<const Config*> phases = PhasesOf(config);
  const auto has_paths = [](const Config* phase) { return !phase->spec.data.paths.empty(); };
  const auto random = std::ranges::find_if(
      phases, [&](const Config* phase) { return !has_paths(phase) && !phase->spec.data.synthetic; });
  const bool has_data = random == phases.end();
  if (has_data && (config.origins.contains("checkpoint.dir") || std::ranges::none_of(phases, has_paths)))
    return std::nullopt;
  double gpu_hours = 0;
  for (const pb::Plan* phase : PhasesOf(std::as_const(plan))) gpu_hours += Predict(*phase).gpu_hours;
  if (gpu_hours <= kExpensiveGpuHours) return std::nullopt;

  const std::string cost = fmt::format("the run would take about {} GPU-hours", FormatGpuHours(gpu_hours));
  if (has_data) {
    return Diagnostic{
        .location = Locate(config.origins, ""),
        .code = "no-checkpoints",
        .message = cost + " and save nothing",
        .hints = {"set `checkpoint.dir`", R"(if it is to save nothing, set `checkpoint.dir = ""`)"}};
  }
  if (!checkpoint.init_from.empty() || !checkpoint.branch_from.empty()) {
    const std::string key = checkpoint.init_from.empty() ? "checkpoint.branch_from" : "checkpoint.init_from";
    return Diagnostic{.location = Locate(config.origins, key),
                      .code = "no-data",
                      .message = fmt::format("{} to train the weights of `{}` on random tokens", cost, key),
                      .hints = {kAddData, kMeanRandom}};
  }
  if (std::ranges::any_of(phases, has_paths)) {
    return Diagnostic{.location = Locate((*random)->origins, ""),
                      .code = "no-data",
                      .message = fmt::format("{}, and {} trains on random tokens", cost,
                                             DescribePhase((*random)->settings.phase())),
                      .hints = {kAddData, kMeanRandom}};
  }
  for (pb::Plan* phase : PhasesOf(&plan)) phase->mutable_training()->set_trial_seconds(60 * kTrialMinutes);
  return Diagnostic{.severity = Severity::kWarning,
                    .location = Locate(config.origins, ""),
                    .code = "trial",
                    .message = fmt::format("{} on random tokens, so it is a trial that ends after {} minutes",
                                           cost, kTrialMinutes),
                    .hints = {kAddData, kMeanRandom}};
}

}  // namespace mplan
