#include "schema/phases.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "schema/rank.h"
#include "support/error.h"

namespace mplan {
namespace {

using Unit = pb::Duration::Unit;

double CountIn(const pb::Stretch& stretch, Unit unit) {
  if (unit == pb::Duration::STEPS) return stretch.steps();
  return unit == pb::Duration::SAMPLES ? stretch.samples() : stretch.tokens();
}

// From the run's start. Its last size of step goes on beyond its end.
double Convert(const std::vector<pb::Stretch>& steps, double count, Unit from, Unit to) {
  if (from == to) return count;
  double converted = 0;
  for (const pb::Stretch& stretch : steps) {
    const double size = CountIn(stretch, from);
    if (count <= size || &stretch == &steps.back()) return converted + count * CountIn(stretch, to) / size;
    converted += CountIn(stretch, to);
    count -= size;
  }
  return converted;
}

double InSamples(const pb::Plan& plan, double count) {
  const Unit unit = plan.phase().schedule_unit();
  if (unit == pb::Duration::STEPS) return count * plan.training().phases().rbegin()->samples();
  return unit == pb::Duration::SAMPLES ? count : count / plan.training().seq_length();
}

bool HasSteps(const pb::Stretch& stretch) {
  return std::min({stretch.steps(), stretch.samples(), stretch.tokens()}) > 0;
}

}  // namespace

std::vector<const pb::Plan*> PhasesOf(const pb::Plan& run) {
  std::vector<const pb::Plan*> phases = {&run};
  for (const pb::Plan& later : run.later_phases()) phases.push_back(&later);
  return phases;
}

std::vector<pb::Plan*> PhasesOf(pb::Plan* run) {
  std::vector<pb::Plan*> phases = {run};
  for (pb::Plan& later : *run->mutable_later_phases()) phases.push_back(&later);
  return phases;
}

std::vector<std::string> DatasetPaths(const pb::Plan& run) {
  std::vector<std::string> paths;
  std::set<std::string_view> seen;
  const auto add = [&](const std::string& path) {
    if (seen.insert(path).second) paths.push_back(path);
  };
  for (const pb::Plan* plan : PhasesOf(run)) {
    std::ranges::for_each(plan->data().paths(), add);
    for (const pb::Data::Evaluated& dataset : plan->data().evaluated()) add(dataset.path());
  }
  return paths;
}

size_t FindPhase(const pb::Plan& run, std::string_view name) {
  const auto& names = run.phase().names();
  for (int place = 0; place < std::max(names.size(), 1); ++place) {
    if (name == std::to_string(place + 1) || (!names.empty() && name == names[place])) return place;
  }
  if (names.empty()) throw Error("{} has no phases, so none is called `{}`", run.name(), name);
  throw Error("{} has no phase `{}`; its phases are {}", run.name(), name, fmt::join(names, ", "));
}

pb::Plan OnePhase(const pb::Plan& run, std::string_view name, std::string_view needed_by) {
  if (name.empty() && run.has_phase()) {
    throw Error("{} takes one phase at a time; add --phase, with one of {}", needed_by,
                fmt::join(run.phase().names(), ", "));
  }
  pb::Plan plan = *PhasesOf(run).at(name.empty() ? 0 : FindPhase(run, name));
  plan.clear_phase();
  plan.clear_later_phases();
  return plan;
}

std::string DescribePhase(const pb::Phase& phase) {
  const std::string number = std::to_string(phase.index() + 1);
  const std::string& name = phase.names(static_cast<int>(phase.index()));
  return fmt::format("phase {} of {}{}", number, phase.names_size(), name == number ? "" : " (" + name + ")");
}

void CheckPhases(const pb::Plan& run) {
  if (!run.has_phase() && run.later_phases().empty()) return;
  const std::vector<const pb::Plan*> phases = PhasesOf(run);
  for (size_t index = 0; index < phases.size(); ++index) {
    const pb::Plan& plan = *phases[index];
    if (plan.phase().index() != index || plan.phase().names_size() != std::ssize(phases) ||
        (index > 0 && !plan.later_phases().empty()) ||
        !std::ranges::all_of(plan.phase().schedule_rest(), HasSteps))
      throw Error("its phase {} is out of place", index + 1);
    if (WorldSize(plan) != WorldSize(run) || plan.checkpointing().dir() != run.checkpointing().dir())
      throw Error("its phase {} has other ranks or another folder than the first", index + 1);
  }
}

pb::Stretch StretchOf(double steps, double samples, double tokens) {
  pb::Stretch stretch;
  stretch.set_steps(steps);
  stretch.set_samples(samples);
  stretch.set_tokens(tokens);
  return stretch;
}

double PlaceOnSchedule(const pb::Plan& plan, const pb::Stretch& trained) {
  return InSamples(plan, CountIn(trained, plan.phase().schedule_unit()));
}

pb::LearningRate SharedRate(const pb::Plan& plan, std::vector<pb::Stretch> steps) {
  steps.insert(steps.end(), plan.phase().schedule_rest().begin(), plan.phase().schedule_rest().end());
  pb::LearningRate rate = plan.optimizer().rate();
  const Unit axis = plan.phase().schedule_unit();
  const auto along = [&](const pb::Duration& duration) {
    return Convert(steps, static_cast<double>(duration.count()), duration.unit(), axis);
  };
  double end = along(rate.length());
  if (rate.length().count() == 0) {
    for (const pb::Stretch& stretch : steps) end += CountIn(stretch, axis);
  }
  rate.set_decay_end(InSamples(plan, end));
  rate.set_warmup_end(rate.warmup_fraction() * rate.decay_end() + InSamples(plan, along(rate.warmup())));
  rate.set_decay_start(rate.warmup_end());
  if (rate.has_final_decay()) {
    const Unit unit = rate.final_decay().unit();
    const double start = Convert(steps, end, axis, unit) - static_cast<double>(rate.final_decay().count());
    rate.set_decay_start(InSamples(plan, Convert(steps, start, unit, axis)));
  }
  return rate;
}

}  // namespace mplan
