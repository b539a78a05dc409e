#include "compiler/cli/commands.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "compiler/cli/check_formats.h"
#include "compiler/cli/input.h"
#include "compiler/compile.h"
#include "compiler/config/presets.h"
#include "compiler/config/sources.h"
#include "compiler/config/text.h"
#include "compiler/cost/memory.h"
#include "compiler/ir/print.h"
#include "compiler/report/phases.h"
#include "compiler/report/report.h"
#include "schema/hugging_face/config.h"
#include "schema/output_file.h"
#include "schema/phases.h"
#include "schema/plan_file.h"
#include "schema/schedule.h"
#include "schema/segments.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

std::string ExportRefusal(const pb::Plan& plan) {
  const nlohmann::json config =
      nlohmann::json::parse(plan.config_json(), nullptr, /*allow_exceptions=*/false);
  try {
    if (config.contains("model")) hf::WriteConfig(config.at("model"), /*preferred=*/nullptr);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

// A plan that cannot be read is one more fault of the list, as a config is.
std::optional<pb::Plan> Check(const ConfigSource& source, Diagnostics& diagnostics) {
  std::optional<Input> input;
  try {
    input.emplace(source);
  } catch (const Error& error) {
    diagnostics.push_back({.location = {.file = ToValidUtf8(source.name)},
                           .code = "unreadable-file",
                           .message = ToValidUtf8(error.what())});
    return std::nullopt;
  }
  return input->RunnablePlan(diagnostics);
}

void PrintPass(const std::string& name, const pb::Plan& run) {
  int64_t fullest = 0;
  std::string phases;
  for (const pb::Plan* plan : PhasesOf(run)) {
    fullest = std::max(fullest, NeededBytes(*plan));
    if (!plan->has_phase()) continue;
    phases += fmt::format("  {}: {} steps, {}\n", DescribePhase(plan->phase()),
                          FormatCount(TotalSteps(plan->training())), FormatBytes(NeededBytes(*plan)));
  }
  fmt::print("{}: ok, {} parameters, {} on the fullest GPU\n{}", name, FormatCount(CountParameters(run)),
             FormatBytes(fullest), phases);
}

}  // namespace

void PrintDiagnostics(const Diagnostics& diagnostics) {
  for (const Diagnostic& diagnostic : diagnostics) fmt::print(stderr, "{}", Render(diagnostic));
}

std::optional<pb::Plan> LoadVerified(const ConfigSource& source) {
  Diagnostics diagnostics;
  std::optional<pb::Plan> plan = Input(source).VerifiedPlan(diagnostics);
  PrintDiagnostics(diagnostics);
  return plan;
}

int RunCompile(const ConfigSource& source, const std::string& output, bool force) {
  const bool is_piped = output == "-" || output == "/dev/stdout";
  if (!is_piped) RequireReplaceable({"-o", output, force}, LooksLikePlan);
  Diagnostics diagnostics;
  const std::optional<pb::Plan> plan = Input(source).RunnablePlan(diagnostics);
  PrintDiagnostics(diagnostics);
  if (!plan) return kExitFailed;
  if (is_piped) {
    fmt::print("{}", EncodePlan(*plan));
  } else {
    SavePlan(*plan, output);
  }
  fmt::print(is_piped ? stderr : stdout, "{}  plan    {}, verified\n", ForEachPhase(*plan, Summarise),
             output);
  return 0;
}

int RunCheck(const std::vector<std::string>& configs, const std::vector<std::string>& overrides,
             const std::string& format, bool warnings_as_errors) {
  std::vector<CheckResult> results;
  bool all_pass = true;
  for (const std::string& name : configs) {
    CheckResult& result = results.emplace_back(CheckResult{.config = name});
    const std::optional<pb::Plan> plan = Check({.name = name, .overrides = overrides}, result.diagnostics);
    if (warnings_as_errors) {
      for (Diagnostic& diagnostic : result.diagnostics) diagnostic.severity = Severity::kError;
    }
    const bool passes = plan && !HasErrors(result.diagnostics);
    all_pass &= passes;
    if (passes) result.export_refusal = ExportRefusal(*PhasesOf(*plan).back());
    if (format != "text") continue;
    PrintDiagnostics(result.diagnostics);
    if (passes) PrintPass(name, *plan);
    if (!result.export_refusal.empty()) fmt::print(stderr, "{}: note: {}\n", name, result.export_refusal);
  }
  if (format == "json") fmt::print("{}", AsJson(results));
  if (format == "github") fmt::print("{}", AsGitHubAnnotations(results));
  return all_pass ? 0 : kExitFailed;
}

int RunVerify(const ConfigSource& source) {
  if (!LoadVerified(source)) return kExitFailed;
  fmt::print("{}: verified: no deadlock, no race, no unwritten read, and every gradient reduced once\n",
             source.name);
  return 0;
}

int RunDump(const ConfigSource& source, const std::string& after_pass) {
  const Input input(source);
  Diagnostics diagnostics;
  if (after_pass.empty()) {
    const std::optional<pb::Plan> plan = input.Plan(diagnostics);
    PrintDiagnostics(diagnostics);
    if (plan) fmt::print("{}", ForEachPhase(*plan, [](const pb::Plan& phase) { return Print(phase); }));
    return plan ? 0 : kExitFailed;
  }
  if (input.is_compiled()) throw Error("{} is a compiled plan; --after needs its config", source.name);
  const std::optional<Config> config = input.LoadConfig(diagnostics);
  PrintDiagnostics(diagnostics);
  if (!config) return kExitFailed;
  for (const Config* phase : PhasesOf(*config)) {
    if (phase->settings.has_phase()) fmt::print("== {} ==\n", DescribePhase(phase->settings.phase()));
    fmt::print("{}", PrintAfter(*phase, after_pass));
  }
  return 0;
}

void PrintJobScript(const pb::Plan& plan, ScriptOptions options) {
  const bool is_contained = !plan.job().container_image().empty();
  const bool finds_mrun = options.mrun.empty();
  if (finds_mrun) options.mrun = std::filesystem::read_symlink("/proc/self/exe").replace_filename("mrun");
  if (options.mrun.find('/') != std::string::npos) options.mrun = std::filesystem::absolute(options.mrun);
  const std::string script = JobScript(plan, options);
  Store(options.plan);
  fmt::print("{}", script);

  if (finds_mrun && (is_contained || !std::filesystem::exists(options.mrun))) {
    fmt::print(stderr, "mplan: note: the script runs {}; if {} it elsewhere, say where with --mrun\n",
               options.mrun, is_contained ? "the container has" : "the nodes have");
  }
}

int RunSbatch(const ConfigSource& source, ScriptOptions options) {
  const Input input(source);
  Diagnostics diagnostics;
  const std::optional<pb::Plan> plan =
      input.is_compiled() ? input.Plan(diagnostics) : input.RunnablePlan(diagnostics);
  PrintDiagnostics(diagnostics);
  if (!plan) return kExitFailed;
  options.plan = CopyForJob(*plan, input.is_plan() ? std::filesystem::absolute(source.name).parent_path()
                                                   : std::filesystem::current_path());
  PrintJobScript(*plan, options);
  if (input.is_compiled() && plan->training().trial_seconds() > 0) {
    fmt::print(stderr, "mplan: warning: {} is a trial on random tokens, and ends after {}\n", source.name,
               FormatSeconds(plan->training().trial_seconds()));
  }
  return 0;
}

int RunPresets(const std::string& name) {
  if (!name.empty()) {
    std::optional<Preset> preset = FindPreset(ModelPresets(), name);
    if (!preset) preset = FindPreset(ClusterProfiles(), name);
    if (!preset) throw Error("there is no preset or cluster profile `{}`; `mplan presets` lists them", name);
    fmt::print("{}", preset->text);
    return 0;
  }
  fmt::print("Models, for `mplan compile NAME` or `extends = \"NAME\"`:\n");
  for (const Preset& preset : ModelPresets()) fmt::print("  {:<16} {}\n", preset.name, preset.description());
  fmt::print("\nClusters, for `cluster.profile`:\n");
  for (const Preset& preset : ClusterProfiles())
    fmt::print("  {:<16} {}\n", preset.name, preset.description());
  return 0;
}

}  // namespace mplan
