#include "compiler/import/shell/shell.h"

#include <fmt/core.h>

#include <utility>

#include "compiler/config/text.h"
#include "compiler/import/job_options.h"
#include "compiler/import/shell/parser.h"

namespace mplan::importer {
namespace {

// About a second of evaluation. A command costs 50, and so do 1,600 bytes of text.
constexpr size_t kMostWork = 20'000'000;
constexpr size_t kLongestText = size_t{4} << 20;

}  // namespace

Shell::Shell(Session& session) : session_(session) {
  EnterJob({.directives = FindDirectives(report_, report_.Text(0), {.offset = 0})});
  state_.script = report_.Name(0);
  // Other bytes could pass for the marker of an unknown.
  for (const std::string& word : session.request.arguments) state_.arguments.push_back(ToValidUtf8(word));
  state_.variables["IFS"].items[0] = " \t\n";
  const std::map<std::string, std::string>& environment = session.request.environment;
  for (const auto& [name, value] : environment) {
    state_.variables[name].items[0] = value;
    state_.exported.insert(name);
  }
  state_.folder = environment.contains("PWD") ? environment.at("PWD") : Absent("PWD", {});
}

void Shell::EnterJob(JobRequest request) {
  job_request_ = std::move(request);
  job_ = EnvironmentOf(ReadRequest(session_, job_request_));
  for (const auto& [name, value] : job_.variables) {
    if (session_.request.environment.contains(name)) continue;
    state_.variables[name] = {{{0, value}}};
    state_.exported.insert(name);
  }
}

void Shell::Spend(size_t work) {
  work_ += work;
  if (work_ > kMostWork) {
    report_.Refuse(place_, "runaway-script",
                   "the script takes too many steps; is there an endless loop or a huge expansion here?");
  }
}

void Shell::SpendOnText(size_t size) {
  if (size > kLongestText) report_.Refuse(place_, "runaway-script", "a value grows beyond 4 MiB here");
  Spend(2 + size / 32);
}

State Shell::Snapshot() {
  const auto spend_on = [this](const Variable& variable) {
    Spend(4 + 4 * variable.keys.size());
    for (const auto& [index, item] : variable.items) SpendOnText(item.size());
    for (const auto& [key, index] : variable.keys) SpendOnText(key.size());
  };
  for (const auto& [name, variable] : state_.variables) spend_on(variable);
  for (const auto& locals : state_.hidden) {
    for (const auto& [name, variable] : locals) spend_on(variable ? *variable : Variable{});
  }
  for (const std::string& argument : state_.arguments) SpendOnText(argument.size());
  for (const std::string& folder : state_.folders) SpendOnText(folder.size());
  for (const auto& [path, text] : state_.written_scripts) SpendOnText(path.size() + text.size());
  SpendOnText(state_.output.size() + state_.folder.size());
  Spend(20 + 2 * (state_.functions.size() + state_.exported.size()));
  return state_;
}

std::string Shell::Output(const std::string& description) {
  return unknowns_.Make({.kind = Unknown::Kind::kOutput, .name = description, .place = place_});
}

void Shell::Print(const std::string& text) {
  if (!is_capturing_) return;
  state_.output += text;
  SpendOnText(state_.output.size());
}

std::string Shell::OutputOf(const Action& action) {
  const bool was_capturing = std::exchange(is_capturing_, true);
  std::string outer = std::exchange(state_.output, "");
  action();
  is_capturing_ = was_capturing;
  return std::exchange(state_.output, std::move(outer));
}

void Shell::NoteDeadEnd(const std::string& command) {
  if (dead_ends_.size() < 4) dead_ends_.emplace_back(place_, command);
}

void Shell::WarnOfUnread(const std::string& what, const std::string& hint) {
  has_unread_file_ = true;
  report_.Warn(place_, "unread-file", what + ", so what it sets is not known", {hint});
}

void Shell::WarnOfUnknownSettings(const std::string& builtin) {
  WarnOfUnread(fmt::format("only a real run would know what `{}` is given here", builtin),
               "if it sets anything that the launch uses, write that out in a copy of the script");
}

Launch Shell::FollowScript() {
  state_.variables["BASH_SOURCE"].items[0] = state_.script;
  RunCode(report_.Text(0), {.offset = 0});
  FollowSubmissions();
  return ChooseLaunch();
}

Launch Shell::FollowFlagList() {
  const std::vector<Word> words = Parser(report_, report_.Text(0), {.offset = 0}).AllWords();
  Fields arguments = Expand(words);
  arguments.insert(arguments.end(), state_.arguments.begin(), state_.arguments.end());
  RecordLaunch({}, arguments);
  return ChooseLaunch();
}

Launch Shell::ChooseLaunch() {
  std::erase_if(taken_as_unset_, [this](const std::string& name) { return required_.contains(name); });
  if (!taken_as_unset_.empty()) {
    report_.Note(fmt::format("taken to be unset: ${}; `--env NAME=VALUE` sets a variable",
                             Join({taken_as_unset_.begin(), taken_as_unset_.end()}, ", $")));
  }
  if (!guards_.empty())
    report_.Note("taken not to stop the script: the check at " +
                 Join({guards_.begin(), guards_.end()}, ", "));
  if (launches_.empty()) RefuseNoLaunch();
  // Beside pretrain_gpt.py, another program with its flags is a tool, such as a converter.
  if (LaunchesGpt())
    std::erase_if(launches_, [](const Launch& launch) { return !launch.renamed_entry_point.empty(); });

  const auto chosen = static_cast<size_t>(session_.request.launch);
  if (chosen == 0 ? launches_.size() == 1 : chosen <= launches_.size()) {
    const Launch& launch = launches_[chosen == 0 ? 0 : chosen - 1];
    if (!launch.renamed_entry_point.empty()) {
      report_.Warn(launch.place, "renamed-entry-point",
                   fmt::format("`{}` is read as pretrain_gpt.py, since it gets Megatron-LM's flags",
                               launch.renamed_entry_point),
                   {"check whether its own code changes the model, the loss or the data"});
    }
    return WithoutListStarts(launch);
  }
  Diagnostic fault{.location = report_.Locate(launches_.back().place),
                   .code = "several-launches",
                   .message = chosen > 0
                                  ? fmt::format("the script has no launch {}", chosen)
                                  : fmt::format("the script can launch {} different runs", launches_.size()),
                   .hints = {"choose one with `--launch NUMBER`; with `--words`, that shows its flags"}};
  for (size_t i = 0; i < std::min<size_t>(launches_.size(), 8); ++i)
    fault.notes.push_back(fmt::format("launch {} is at {}", i + 1, report_.Where(launches_[i].place)));
  throw Refusal(fault);
}

// A list that the script builds up starts empty, unless something unread may have begun it.
Launch Shell::WithoutListStarts(Launch launch) {
  if (launch.follows_unread_file) return launch;
  Fields arguments;
  for (std::string& word : launch.arguments) {
    const Unknown* first = MarkerSize(word) > 0 ? unknowns_.In(word)[0] : nullptr;
    if (first != nullptr && first->starts_list) {
      unknowns_.WarnOfEmpty(*first);
      if (word.erase(0, MarkerSize(word)).empty()) continue;
    }
    arguments.push_back(std::move(word));
  }
  launch.arguments = std::move(arguments);
  return launch;
}

void Shell::RefuseNoLaunch() const {
  Diagnostic fault{.location = report_.Locate({}),
                   .code = "no-launch",
                   .message = "found no launch of pretrain_gpt.py, no list of flags and no argument dump"};
  if (other_model_) {
    fault.location = report_.Locate(other_model_->first);
    fault.message =
        fmt::format("the script launches `{}`, which does not pre-train a GPT model", other_model_->second);
  } else if (state_.flow == Flow::kExit && exit_) {
    fault.location = report_.Locate(*exit_);
    fault.message = "the script exits here, before it launches pretrain_gpt.py";
    fault.hints.emplace_back("if it needs arguments, give them after its name");
  }
  if (unrecognised_) {
    fault.notes.push_back(
        fmt::format("{} starts `{}`, but not with Megatron-LM's flags for a batch and a length or rate",
                    report_.Where(unrecognised_->first), unrecognised_->second));
  }
  for (const auto& [place, command] : dead_ends_) {
    if (HasUnknown(command)) {
      const Diagnostic why = unknowns_.Explain(place, "", command);
      fault.notes.push_back(fmt::format("the command at {} is not known", report_.Where(place)));
      fault.notes.insert(fault.notes.end(), why.notes.begin(), why.notes.end());
      fault.hints.insert(fault.hints.end(), why.hints.begin(), why.hints.end());
    } else {
      fault.hints.push_back(
          fmt::format("{} hands over to `{}`; import the script that runs there, with its "
                      "arguments and `--env` for its variables",
                      report_.Where(place), command));
    }
  }
  throw Refusal(fault);
}

}  // namespace mplan::importer
