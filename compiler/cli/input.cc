#include "compiler/cli/input.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "compiler/compile.h"
#include "compiler/cost/memory.h"
#include "compiler/fit.h"
#include "compiler/intent.h"
#include "compiler/optim/bad_pattern.h"
#include "compiler/too_large.h"
#include "compiler/verify/verify.h"
#include "schema/phases.h"
#include "schema/plan_file.h"
#include "schema/segments.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

std::optional<pb::Plan> CompilePhase(const Config& config, Diagnostics& diagnostics) {
  pb::Plan plan;
  try {
    plan = Compile(config);
  } catch (const TooLarge& error) {
    diagnostics.push_back(
        {.location = Locate(config.origins, ""), .code = "too-large", .message = error.what()});
    return std::nullopt;
  } catch (const BadPattern& error) {
    diagnostics.push_back(
        {.location = Locate(config.origins, error.key()), .code = "bad-pattern", .message = error.what()});
    return std::nullopt;
  }
  try {
    Verify(plan);
  } catch (const Error& error) {
    throw Error("the plan for {} failed its proof, which is a fault in mplan and not in the config: {}",
                plan.name(), error.what());
  }
  return plan;
}

// What a checkpoint holds: by parameter, its shape and the names of its state.
std::map<std::string, std::string> StoredState(const pb::Plan& plan) {
  std::map<std::string, std::string> stored;
  ForEachHeldParameter(
      plan, [&](const pb::Parameter& parameter, const pb::Program&, const pb::Bucket& bucket) {
        std::set<std::string> names;
        for (const pb::State& state : bucket.state()) names.insert(state.name());
        stored[parameter.name()] =
            fmt::format("{} {} {}", parameter.rows(), parameter.cols(), fmt::join(names, " "));
      });
  return stored;
}

// The keys that are known to do so have been refused by name. This is for the rest.
void RequireSameState(const pb::Plan& first, const Config& config, const pb::Plan& plan,
                      Diagnostics& diagnostics) {
  const std::map<std::string, std::string> before = StoredState(first);
  const std::map<std::string, std::string> after = StoredState(plan);
  const auto [one, other] = std::ranges::mismatch(before, after);
  if (one == before.end() && other == after.end()) return;
  diagnostics.push_back(
      {.location = Locate(config.origins, ""),
       .code = "not-in-phase",
       .message = fmt::format("{} could not go on from the one before: it gives `{}` another "
                              "shape or other optimizer state",
                              DescribePhase(plan.phase()), (one != before.end() ? one : other)->first)});
}

std::optional<pb::Plan> CompileVerified(const Config& config, Diagnostics& diagnostics) {
  std::optional<pb::Plan> run = CompilePhase(config, diagnostics);
  if (!run) return std::nullopt;
  for (const Config& later : config.later_phases) {
    std::optional<pb::Plan> plan = CompilePhase(later, diagnostics);
    if (!plan) return std::nullopt;
    RequireSameState(*run, later, *plan, diagnostics);
    *run->add_later_phases() = *std::move(plan);
  }
  return HasErrors(diagnostics) ? std::nullopt : std::move(run);
}

}  // namespace

Input::Input(ConfigSource given) : given_(std::move(given)) {
  if (!LooksLikePlan(given_.name) && !given_.name.ends_with(".pb")) return;
  const pb::PlanFile file = LoadPlanFile(given_.name);
  if (file.format_version() == kPlanFormatVersion) {
    if (!given_.overrides.empty())
      throw Error("{} is a compiled plan, which --set cannot change; give its config instead", given_.name);
    plan_ = PlanIn(file, given_.name).plan;
    return;
  }
  const std::vector<std::string>& additions = migration_.emplace(file, given_).additions();
  fmt::print(
      stderr,
      "mplan: note: {} has plan format {}, so the config inside it is compiled again{}. mrun takes only a "
      "plan that `mplan compile` has written anew\n",
      given_.name, file.format_version(),
      additions.empty() ? "" : fmt::format(", with `{}` for the same run", fmt::join(additions, "` and `")));
}

std::optional<Config> Input::LoadConfig(Diagnostics& diagnostics) const {
  return migration_ ? migration_->Load(diagnostics) : mplan::LoadConfig(given_, diagnostics);
}

std::optional<pb::Plan> Input::Plan(Diagnostics& diagnostics) const {
  if (plan_) return plan_;
  const std::optional<Config> config = LoadConfig(diagnostics);
  if (!config) return std::nullopt;
  std::optional<pb::Plan> plan = CompileVerified(*config, diagnostics);
  // A report shows a trial as one, and refuses nothing.
  if (plan) ReviewIntent(*config, *plan);
  return plan;
}

std::optional<pb::Plan> Input::VerifiedPlan(Diagnostics& diagnostics) const {
  if (!plan_) return Plan(diagnostics);
  for (const pb::Plan* phase : PhasesOf(*plan_)) {
    try {
      Verify(*phase);
    } catch (const Error& error) {
      throw Error("{} is not safe to run: {}{}", given_.name,
                  phase->has_phase() ? "in " + DescribePhase(phase->phase()) + ", " : "", error.what());
    }
  }
  return plan_;
}

std::optional<pb::Plan> Input::RunnablePlan(Diagnostics& diagnostics) const {
  if (plan_) return VerifiedPlan(diagnostics);
  const std::optional<Config> config = LoadConfig(diagnostics);
  if (!config) return std::nullopt;
  std::optional<pb::Plan> plan = CompileVerified(*config, diagnostics);
  if (!plan) return std::nullopt;
  bool fits = true;
  for (const pb::Plan* phase : PhasesOf(*plan)) {
    if (Fits(*phase)) continue;
    fits = false;
    diagnostics.push_back(RefuseSize(*PhasesOf(*config).at(phase->phase().index()), *phase));
  }
  // A run that cannot start costs nothing.
  if (const auto doubt = fits ? ReviewIntent(*config, *plan) : std::nullopt) diagnostics.push_back(*doubt);
  return HasErrors(diagnostics) ? std::nullopt : std::move(plan);
}

Diagnostic Input::RefuseSize(const Config& config, const pb::Plan& plan) const {
  if (!migration_) return DoesNotFit(given_, config, plan);
  Diagnostic refusal = DoesNotFit(migration_->source(), config, plan);
  refusal.notes.push_back(fmt::format(
      "the stored plan counted a reserve of {}; add a fix to this command, and its checkpoints still resume",
      FormatBytes(migration_->stored_reserve_bytes())));
  return refusal;
}

}  // namespace mplan
