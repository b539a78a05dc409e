#include "compiler/report/phases.h"

#include <fmt/format.h>

#include <algorithm>

#include "compiler/report/json.h"
#include "compiler/report/report.h"
#include "schema/phases.h"
#include "schema/schedule.h"
#include "support/units.h"

namespace mplan {
namespace {

std::string Heading(const pb::Phase& phase) {
  return fmt::format("{}== {} ==\n", phase.index() > 0 ? "\n" : "", DescribePhase(phase));
}

struct Totals {
  int64_t steps = 0;
  double tokens = 0;
  double seconds = 0;
  double gpu_hours = 0;

  void Add(const pb::Plan& plan, const Prediction& prediction) {
    steps += TotalSteps(plan.training());
    tokens += static_cast<double>(TotalSamples(plan.training())) * plan.training().seq_length();
    seconds += prediction.run_seconds;
    gpu_hours += prediction.gpu_hours;
  }
};

}  // namespace

std::string ForEachPhase(const pb::Plan& run, const std::function<std::string(const pb::Plan&)>& describe) {
  if (!run.has_phase()) return describe(run);
  std::string text;
  for (const pb::Plan* plan : PhasesOf(run)) text += Heading(plan->phase()) + describe(*plan);
  return text;
}

std::string ExplainPhases(const pb::Plan& run) {
  Totals totals;
  const std::string text = ForEachPhase(run, [&totals](const pb::Plan& plan) {
    const Prediction prediction = Predict(plan);
    totals.Add(plan, prediction);
    return Explain(plan, prediction);
  });
  return fmt::format(
      "{}\n== all phases ==\n  run     {} steps, {} tokens\n  finish  in {}, for {} GPU-hours\n", text,
      FormatCount(totals.steps), FormatCount(static_cast<int64_t>(std::min(totals.tokens, 9e18))),
      FormatSeconds(totals.seconds), FormatGpuHours(totals.gpu_hours));
}

std::string ExplainPhasesAsJson(const pb::Plan& run) {
  Totals totals;
  Json phases = Json::array();
  for (const pb::Plan* plan : PhasesOf(run)) {
    const Prediction prediction = Predict(*plan);
    Json phase = {{"name", plan->phase().names(static_cast<int>(plan->phase().index()))},
                  {"first_step", totals.steps + 1}};
    phase.update(Report(*plan, prediction));
    phases.push_back(std::move(phase));
    totals.Add(*plan, prediction);
  }
  Json report = phases.front();
  report.erase("name");
  report.erase("first_step");
  report["steps"] = totals.steps;
  report["run_seconds"] = totals.seconds;
  report["gpu_hours"] = totals.gpu_hours;
  report["phases"] = std::move(phases);
  return Dump(report) + "\n";
}

std::string ComparePhases(const pb::Plan& before, const pb::Plan& after) {
  if (!before.has_phase() && !after.has_phase()) return Compare(before, after);
  const std::vector<const pb::Plan*> first = PhasesOf(before);
  const std::vector<const pb::Plan*> second = PhasesOf(after);
  const bool is_longer = second.size() >= first.size();
  std::string text;
  for (const pb::Plan* plan : is_longer ? second : first) {
    const size_t index = plan->phase().index();
    text += Heading(plan->phase());
    if (index < std::min(first.size(), second.size())) {
      text += Compare(*first[index], *second[index]);
    } else {
      text += fmt::format("Only the {} has it.\n{}", is_longer ? "second" : "first", Summarise(*plan));
    }
  }
  return text;
}

}  // namespace mplan
