#include "compiler/import/import.h"

#include <fmt/core.h>

#include "compiler/compile.h"
#include "compiler/config/text.h"
#include "compiler/cost/memory.h"
#include "compiler/fit.h"
#include "compiler/import/advice.h"
#include "compiler/import/argument_dump.h"
#include "compiler/import/files.h"
#include "compiler/import/model_config.h"
#include "compiler/import/secrets.h"
#include "compiler/import/shell/shell.h"
#include "compiler/import/translate.h"
#include "schema/segments.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan::importer {
namespace {

// A log may be far longer, but lists its arguments at the start.
constexpr size_t kMostInput = size_t{16} << 20;

bool IsFlagList(std::string_view text) {
  for (const std::string_view line : Split(text, "\n")) {
    if (!Trim(line).empty() && !Trim(line).starts_with('#')) return Trim(line).starts_with("--");
  }
  return false;
}

struct Input {
  std::string name;
  std::string bytes;
  bool is_model_config = false;
};

Input ReadInput(const ImportRequest& request) {
  const std::string path = FileToImport(request.input);
  Input input{.name = path == "-" ? "stdin" : path,
              .bytes = ReadStart(path == "-" ? "/dev/stdin" : path, kMostInput)};
  input.is_model_config = IsModelConfig(input.name, input.bytes);
  if (input.is_model_config && input.bytes.size() == kMostInput)
    throw Error("{} is larger than the limit of 16 MiB for a Hugging Face config", input.name);
  return input;
}

Launch FindLaunch(Session& session, const Input& input, JobOptions& job) {
  const std::optional<std::string> text = DecodeText(input.bytes);
  if (!text) throw Error("{} is not a text file", input.name);
  session.report.AddFile(input.name, *text);
  if (std::optional<Launch> logged = ReadArgumentDump(session)) return *logged;
  if (input.bytes.size() == kMostInput)
    throw Error("{} is too long for a script, and has no argument dump in its first 16 MiB", input.name);

  Shell shell(session);
  Launch launch = IsFlagList(*text) ? shell.FollowFlagList() : shell.FollowScript();
  job = ReadRequest(session, launch.job);
  ReadLaunchers(launch, job);
  return launch;
}

// The draft, as the config loader sees it.
struct Loaded {
  Draft::Text text;
  ConfigSource source;
  Diagnostics diagnostics;
  std::optional<Config> config;

  explicit Loaded(const Draft& draft) : text(draft.Write({})) {
    source = {.name = "imported.toml", .text = text.toml};
    config = LoadConfig(source, diagnostics);
  }

  std::string KeyAt(int line) const {
    const auto next = text.keys.upper_bound(line);
    return next == text.keys.begin() ? "" : std::prev(next)->second;
  }
};

// The loader points into a text that the user has not seen. This points to the script instead.
Diagnostic Relocated(const Translation& run, const Loaded& loaded, Diagnostic diagnostic) {
  const auto origin = [&](int line) {
    const std::string key = loaded.KeyAt(line);
    if (!key.empty() && run.draft.IsOverridden(key)) return Location{.file = "--set"};
    return run.session.report.Locate(key.empty() ? run.launch.place : run.draft.ReasonFor(key).place);
  };
  if (diagnostic.location.file == loaded.source.name) diagnostic.location = origin(diagnostic.location.line);
  const std::string label = loaded.source.name + ":";
  for (std::string& note : diagnostic.notes) {
    const size_t at = note.rfind(label);
    if (at == std::string::npos || !IsDigit(note[at + label.size()])) continue;
    note = note.substr(0, at) + FormatPlace(origin(std::stoi(note.substr(at + label.size()))));
  }
  return diagnostic;
}

void EraseIdleKeys(const Translation& run) {
  const Loaded loaded(run.draft);
  std::vector<std::string> idle_flags;
  for (const Diagnostic& diagnostic : loaded.diagnostics) {
    const std::string key = loaded.KeyAt(diagnostic.location.line);
    if (diagnostic.code != "no-effect" || key.empty()) continue;
    if (!run.draft.ReasonFor(key).flag.empty()) idle_flags.push_back(run.draft.ReasonFor(key).flag);
    run.draft.Erase(key);
  }
  if (!idle_flags.empty() && !run.launch.is_from_log)
    run.session.report.Note("left out, as they have no effect in this run: " + Join(idle_flags, ", "));
}

std::optional<std::string> Finish(const Translation& run) {
  Report& report = run.session.report;
  EraseIdleKeys(run);
  const Loaded loaded(run.draft);
  for (const Diagnostic& diagnostic : loaded.diagnostics) report.Add(Relocated(run, loaded, diagnostic));
  if (!loaded.config) return std::nullopt;

  const pb::Plan plan = Compile(*loaded.config);
  Advise(run, loaded.config->spec, CountParameters(plan));
  if (!Fits(plan)) {
    Diagnostic too_large = Relocated(run, loaded, DoesNotFit(loaded.source, *loaded.config, plan));
    too_large.severity = Severity::kWarning;
    report.Add(too_large);
  }
  const std::string size = FormatCount(CountParameters(plan)) + " parameters";
  report.Note("the model has " + size);
  std::vector<std::string> heading = {fmt::format("Imported from {}: {}.", BaseName(report.Name(0)), size)};
  if (!run.flags.dropped().empty()) heading.push_back("Without " + Join(run.flags.dropped(), ", ") + ".");
  if (!run.draft.Has("cluster.profile") && !run.draft.Has("cluster.gpu_memory_gib"))
    heading.emplace_back("The GPUs are taken to be 80 GB H100s. For others, set `profile` under [cluster].");
  return run.draft.Write(heading).toml;
}

}  // namespace

std::optional<std::string> ImportConfig(Session& session) {
  const Input input = ReadInput(session.request);
  if (input.is_model_config) return ImportModelConfig(session, input.name, input.bytes);
  try {
    JobOptions job;
    const Launch launch = FindLaunch(session, input, job);
    const Flags flags(session, launch, job.environment);
    Draft draft(session);
    const Translation run{session, launch, job, flags, draft};
    CopyFlags(run);
    TranslateCluster(run);
    TranslateModel(run);
    TranslateExperts(run);
    TranslateVariants(run);
    TranslateVocabulary(run);
    TranslateDocuments(run);
    TranslateFp8(run);
    TranslateOptimizer(run);
    if (session.report.has_errors()) return std::nullopt;
    TranslateTraining(run);
    TranslateBatchSchedule(run);
    TranslateFiles(run);
    TranslateCapture(run);
    TranslateJob(run);
    return session.report.has_errors() ? std::nullopt : Finish(run);
  } catch (const Refusal& refusal) {
    session.report.Add(refusal.diagnostic);
    return std::nullopt;
  }
}

std::optional<std::string> ImportWords(Session& session) {
  const Input input = ReadInput(session.request);
  if (input.is_model_config)
    throw Error("`--words` is for a launch script, but {} is a Hugging Face config", input.name);
  try {
    JobOptions job;
    const std::vector<std::string> words = WithoutPasswords(FindLaunch(session, input, job).arguments);
    std::string text = "[";
    for (size_t i = 0; i < words.size(); ++i) {
      text += i == 0 ? "\n  " : words[i].starts_with("--") ? ",\n  " : ", ";
      text += Quoted(session.unknowns.Show(words[i]));
    }
    return text + "\n]\n";
  } catch (const Refusal& refusal) {
    session.report.Add(refusal.diagnostic);
    return std::nullopt;
  }
}

}  // namespace mplan::importer
