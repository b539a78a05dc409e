#include "compiler/intent.h"

#include <fmt/format.h>

#include "compiler/cost/time.h"
#include "compiler/report/report.h"

namespace mplan {
namespace {

constexpr double kExpensiveGpuHours = 10;
constexpr int kTrialMinutes = 10;

constexpr const char* kAddData = "set `data.paths`";
constexpr const char* kMeanRandom = "if random tokens are what you want, set `data.synthetic = true`";

}  // namespace

std::optional<Diagnostic> ReviewIntent(const Config& config, pb::Plan& plan) {
  const DataSpec& data = config.spec.data;
  const CheckpointSpec& checkpoint = config.spec.checkpoint;
  const bool has_data = !data.paths.empty();
  if (has_data ? config.origins.contains("checkpoint.dir") : data.synthetic) return std::nullopt;
  const double gpu_hours = Predict(plan).gpu_hours;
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
  plan.mutable_training()->set_trial_seconds(60 * kTrialMinutes);
  return Diagnostic{.severity = Severity::kWarning,
                    .location = Locate(config.origins, ""),
                    .code = "trial",
                    .message = fmt::format("{} on random tokens, so it is a trial that ends after {} minutes",
                                           cost, kTrialMinutes),
                    .hints = {kAddData, kMeanRandom}};
}

}  // namespace mplan
