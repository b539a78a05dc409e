#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cmath>

#include "compiler/cli/commands.h"
#include "compiler/cli/import_command.h"
#include "compiler/cli/planning.h"
#include "compiler/cli/selftest_command.h"
#include "compiler/compile.h"
#include "compiler/config/json_schema.h"
#include "compiler/config/keys.h"
#include "compiler/config/presets.h"
#include "compiler/config/text.h"
#include "compiler/tune/pins.h"
#include "support/cli/program.h"

namespace mplan {
namespace {

void AddForce(CLI::App& command, bool& force) {
  command.add_flag("--force", force, "Replace a file that was edited, or is of another kind");
}

void AddScriptOptions(CLI::App& command, ScriptOptions& script) {
  command.add_option("--scheduler", script.scheduler, "Whose script to write")
      ->check(CLI::IsMember({"slurm", "pbs", "cobalt"}))
      ->capture_default_str();
  command
      .add_option("--mrun", script.mrun,
                  "Where the nodes, or the container, have mrun. Default: beside mplan")
      ->type_name("PATH");
  command.add_flag("--no-gpus", script.no_gpus, "Ask for no GPUs, and train on the CPU");
}

void SetUpExplain(CLI::App& command, const ConfigSource& source, int& status) {
  const auto options = std::make_shared<ExplainOptions>();
  command.add_flag("--json", options->as_json, "Print one JSON object");
  command.add_option("--html", options->html, "Also write a page with charts")->type_name("FILE");
  command.add_option("--trace", options->trace, "Also write the simulated step, for Perfetto")
      ->type_name("FILE");
  command.add_option("--phase", options->phase, "Show only this phase, by its name or number")
      ->type_name("NAME");
  AddForce(command, options->force);
  command.callback([&source, &status, options] { status = RunExplain(source, *options); });
}

void SetUpTune(CLI::App& command, const ConfigSource& source, int& status) {
  const auto options = std::make_shared<TuneOptions>();
  command.add_option("-o,--output", options->output, "Write the winner as a config")->type_name("FILE");
  command.add_option("--top", options->top, "How many layouts to show")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  command.add_option("--time-limit", options->seconds, "Then give the best layout so far; 0 is no limit")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e6))
      ->check([](const std::string& text) {
        return std::isnan(ParseNumber(text).value_or(0)) ? "expected a number" : "";
      })
      ->capture_default_str();
  command.add_option("--pin", options->pins, "Keep this key as the config or --set has it")
      ->type_name("KEY")
      ->allow_extra_args(false)
      ->delimiter(',')
      ->check(CLI::IsMember(PinnableKeys()));
  command.add_flag("--fewest-nodes", options->fewest_nodes,
                   "Search on the fewest nodes that any layout fits");
  AddForce(command, options->force);
  command.callback([&source, &status, options] { status = RunTune(source, *options); });
}

void SetUpDiff(CLI::App& command, const ConfigSource& source, int& status) {
  const auto second = std::make_shared<std::string>();
  command.add_option("second", *second, "Another. Without it, --set makes the second from the first");
  command.callback([&source, &status, second] { status = RunDiff(source, *second); });
}

// CLI11 takes a misspelt command for a missing one.
std::string DescribeFailure(const CLI::App* app, const CLI::Error& error) {
  if (!app->get_subcommands().empty()) return CLI::FailureMessage::simple(app, error);
  std::vector<std::string> commands;
  for (const CLI::App* command : app->get_subcommands({})) commands.push_back(command->get_name());
  const std::vector<std::string> words = app->remaining();
  return fmt::format("{}; the commands are {}\nRun with --help for more information.\n",
                     words.empty() ? "A command is required" : fmt::format("`{}` is not a command", words[0]),
                     fmt::join(commands, ", "));
}

std::vector<Library> Libraries() { return {{"toml++", MPLAN_TOML_VERSION}}; }

Suggestions Suggest() {
  Suggestions words;
  for (const std::string& key : KeyNames()) words["set"].push_back(key + "=");
  for (const Preset& preset : ModelPresets()) {
    for (const char* operand : {"config", "configs", "input", "name"})
      words[operand].emplace_back(preset.name);
  }
  for (const Preset& profile : ClusterProfiles()) words["name"].emplace_back(profile.name);
  return words;
}

int Main(int argc, char** argv) {
  CLI::App app("Validates a training config and compiles it into a plan for mrun.", "mplan");
  app.require_subcommand(1);
  app.failure_message(DescribeFailure);
  int status = 0;
  ConfigSource source;
  const auto takes_overrides = [&](CLI::App* command) {
    command->add_option("--set", source.overrides, "Override a key, as in --set train.steps=100")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    return command;
  };
  const auto add_command = [&](const char* name, const char* help, bool takes_plan) {
    CLI::App* command = app.add_subcommand(name, help);
    command
        ->add_option(takes_plan ? "input" : "config", source.name,
                     takes_plan ? "A plan, a TOML file or a preset" : "A TOML file or a preset")
        ->required();
    return takes_overrides(command);
  };

  std::string output = "plan.pb";
  CLI::App* compile =
      add_command("compile", "Compile and verify a config, or migrate an old plan, and write the plan", true);
  compile->add_option("-o,--output", output, "Where to write the plan; - is standard output")
      ->capture_default_str();
  bool force = false;
  AddForce(*compile, force);
  compile->callback([&] { status = RunCompile(source, output, force); });

  std::vector<std::string> configs;
  std::string format = "text";
  CLI::App* check = takes_overrides(
      app.add_subcommand("check", "Do the same for any number of configs, and write nothing"));
  check->add_option("configs", configs, "TOML files, presets or plans")->required();
  check->add_option("--format", format, "How to report")
      ->check(CLI::IsMember({"text", "json", "github"}))
      ->capture_default_str();
  bool strict = false;
  check->add_flag("--warnings-as-errors", strict, "Fail on a warning too");
  check->callback([&] { status = RunCheck(configs, source.overrides, format, strict); });

  SetUpExplain(*add_command("explain", "Show placement, memory and predicted speed", true), source, status);
  SetUpTune(*add_command("tune", "Search for the fastest layout that fits", false), source, status);
  SetUpDiff(*add_command("diff", "Compare settings, memory and predicted speed", true), source, status);
  app.add_subcommand("schema", "Print a JSON Schema of configs")->callback([] {
    fmt::print("{}", JsonSchema());
  });

  add_command("verify", "Prove a plan free of deadlocks, races and wrong reductions", true)->callback([&] {
    status = RunVerify(source);
  });

  std::string pass;
  CLI::App* dump = add_command("dump", "Print every buffer, op and schedule", true);
  dump->add_option("--after", pass, "Print a config's module after this pass")
      ->check(CLI::IsMember(PassNames()));
  dump->callback([&] { status = RunDump(source, pass); });

  AddImportCommand(app, status);

  ScriptOptions script;
  CLI::App* sbatch = add_command("sbatch", "Print the job script", true);
  AddScriptOptions(*sbatch, script);
  sbatch->callback([&] { status = RunSbatch(source, script); });

  CLI::App* selftest =
      takes_overrides(app.add_subcommand("selftest", "Print a job script that tests a cluster"));
  AddScriptOptions(*selftest, script);
  selftest->callback([&] { status = RunSelftest(source.overrides, script); });

  CLI::App* presets = app.add_subcommand("presets", "List the built-in models and clusters, or print one");
  presets->add_option("name", source.name, "The one to print");
  presets->callback([&] { status = RunPresets(source.name); });

  return ParseCommandLine(app, argc, argv, {.libraries = Libraries, .suggestions = Suggest}).value_or(status);
}

}  // namespace
}  // namespace mplan

int main(int argc, char** argv) { return mplan::RunProgram("mplan", mplan::Main, argc, argv); }
