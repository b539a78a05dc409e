// The jobs that a script hands to `sbatch`. They are followed after it, and only if it has no launch itself:
// what a training job submits is its own continuation, or an evaluation.
#include <algorithm>
#include <utility>

#include "compiler/config/text.h"
#include "compiler/import/job_options.h"
#include "compiler/import/shell/shell.h"

namespace mplan::importer {
namespace {

// Jobs that submit jobs.
constexpr int kMostGenerations = 3;

// sbatch's options that never take the next word.
constexpr std::string_view kShortSwitches = "hHkOsQvVW";
constexpr std::string_view kLongSwitches =
    "--contiguous --exclusive --get-user-env --help --hold --ignore-pbs --nice --no-kill --no-requeue "
    "--overcommit "
    "--oversubscribe --parsable --propagate --quiet --reboot --requeue --spread-job --test-only --usage "
    "--use-min-nodes --verbose --version --wait";

size_t CountOptionWords(const Fields& words) {
  size_t at = 0;
  for (; at < words.size() && words[at].starts_with('-'); ++at) {
    const std::string& word = words[at];
    if (word == "--") return at + 1;
    const bool takes_next = word.starts_with("--")
                                ? word.find('=') == std::string::npos && !IsAmong(word, kLongSwitches)
                                : word.find_first_not_of(kShortSwitches, 1) == word.size() - 1;
    if (takes_next) ++at;
  }
  return std::min(at, words.size());
}

// The last value of an option.
std::optional<std::string> ValueIn(const Fields& words, std::string_view spellings) {
  std::optional<std::string> value;
  for (size_t at = 0; at < words.size(); ++at) {
    const size_t equals = words[at].find('=');
    if (!IsAmong(words[at].substr(0, equals), spellings)) continue;
    if (equals != std::string::npos) {
      value = words[at].substr(equals + 1);
    } else if (at + 1 < words.size()) {
      value = words[at + 1];
    }
  }
  return value;
}

}  // namespace

void Shell::NoteSubmission(const Fields& words, const std::optional<std::string>& input) {
  Spend(100 + 8 * flag_places_.size());
  submissions_.push_back({.words = words,
                          .input = input,
                          .state = Snapshot(),
                          .place = place_,
                          .flag_places = flag_places_,
                          .follows_unread_file = has_unread_file_});
}

void Shell::FollowSubmissions() {
  for (int generation = 0; generation < kMostGenerations && !LaunchesGpt(); ++generation) {
    for (const Submission& submission : std::exchange(submissions_, {})) Follow(submission);
  }
}

void Shell::Follow(const Submission& submission) {
  state_ = submission.state;
  place_ = submission.place;
  flag_places_ = submission.flag_places;
  has_unread_file_ = submission.follows_unread_file;
  const auto operands = submission.words.begin() + CountOptionWords(submission.words);
  Directive command_line{.words = {"SBATCH"}, .place = place_};
  command_line.words.insert(command_line.words.end(), submission.words.begin(), operands);

  const bool names_file = operands != submission.words.end();
  const std::string path = names_file ? *operands : "sbatch";
  std::optional<std::string> text = ValueIn(command_line.words, "--wrap");
  std::optional<int> file;
  if (!names_file) {
    if (!text) text = submission.input;
  } else if (const auto written = state_.written_scripts.find(Absolute(path));
             written != state_.written_scripts.end()) {
    text = written->second;
  } else if (file = LoadFile(path); file) {
    text = report_.Text(*file);
  }
  if (!text || Trim(WithoutUnknowns(*text)).empty()) {
    NoteDeadEnd(path);
    return;
  }
  SpendOnText(text->size());
  // A job that has launched and submits itself again goes on with the same run.
  if (!launches_.empty() && report_.Text(place_.file) == *text) return;

  JobRequest request{.directives = FindDirectives(
                         report_, *text, file ? Place{.file = *file, .offset = 0} : place_.Roughly()),
                     .command_line = command_line};
  Fields options;
  for (const Directive& directive : request.directives)
    options.insert(options.end(), directive.words.begin(), directive.words.end());
  options.insert(options.end(), command_line.words.begin(), command_line.words.end());
  PassOnVariables(ValueIn(options, "--export").value_or("ALL"));
  Assign("SLURM_SUBMIT_DIR", state_.folder);
  state_.exported.insert("SLURM_SUBMIT_DIR");
  EnterJob(std::move(request));

  state_.script = path;
  state_.arguments.assign(operands + (names_file ? 1 : 0), submission.words.end());
  state_.variables["BASH_SOURCE"] = {{{0, file ? report_.Name(*file) : path}}};
  if (const std::optional<std::string> folder = ValueIn(options, "-D --chdir"))
    state_.folder = Absolute(*folder);
  if (file) {
    RunCode(report_.Text(*file), {.file = *file, .offset = 0});
  } else {
    RunComposed(*text, "sbatch");
  }
  parked_.clear();
}

// As `--export=LIST` does. With ALL, sbatch's manual lets the caller's variables win.
void Shell::PassOnVariables(const std::string& list) {
  const Fields items = Words(list, ",");
  const bool passes_all = std::ranges::count(items, "ALL") > 0;
  if (std::ranges::any_of(
          items, [](const std::string& item) { return HasUnknown(item.substr(0, item.find('='))); })) {
    WarnOfUnknownSettings("sbatch --export");
  } else if (!passes_all) {
    std::erase_if(state_.exported, [&](const std::string& name) {
      const bool stays = name.starts_with("SLURM_") || std::ranges::count(items, name) > 0;
      if (!stays) state_.variables[name] = {};
      return !stays;
    });
  }
  for (const std::string& item : items) {
    const std::string name = item.substr(0, item.find('='));
    if (name != item && IsName(name) && state_.exported.insert(name).second)
      Assign(name, item.substr(name.size() + 1));
  }
}

}  // namespace mplan::importer
