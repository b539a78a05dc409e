#include <algorithm>
#include <utility>

#include "compiler/import/shell/parser.h"
#include "compiler/import/shell/shell.h"

namespace mplan::importer {

void Shell::RunCode(std::string_view code, Place start) {
  // The parsed form is kept, and is far larger than the text.
  Spend(code.size());
  Parser parser(report_, code, start, depth_);
  while (state_.flow == Flow::kOnward) {
    std::optional<Command> line = parser.NextLine();
    if (!line) break;
    const size_t parked = parked_.size();
    Run(lines_.emplace_back(std::move(*line)));
    if (state_.flow == Flow::kAbort) state_.flow = Flow::kOnward;
    Rejoin(parked, Flow::kAbort);
  }
}

void Shell::Run(const Command& command) {
  if (state_.flow != Flow::kOnward) return;
  const Nesting nesting(depth_, report_, command.place);
  const Place outer = std::exchange(place_, command.place);
  const bool was_capturing = is_capturing_;
  is_capturing_ &= !command.redirects_output;
  Spend(25);
  command.outputs.empty() ? Dispatch(command) : RunRedirected(command);
  is_capturing_ = was_capturing;
  place_ = outer;
}

void Shell::Dispatch(const Command& command) {
  const std::vector<Command>& children = command.children;
  switch (command.kind) {
    case Command::Kind::kSimple: RunSimple(command); break;
    case Command::Kind::kDeclaration: Declare(command); break;
    case Command::Kind::kSequence:
      for (const Command& child : children) Run(child);
      break;
    case Command::Kind::kAndOr: RunAndOr(command); break;
    case Command::Kind::kPipeline: RunPipeline(command); break;
    case Command::Kind::kNot:
      Run(children[0]);
      state_.status = !state_.status;
      break;
    case Command::Kind::kSubshell: Subshell([&] { Run(children[0]); }); break;
    case Command::Kind::kIf:
      Run(children[0]);
      if (state_.flow != Flow::kOnward) break;
      Branch(
          state_.status, command.place, [&] { Run(children[1]); },
          [&] {
            state_.status = {};
            if (children.size() > 2) Run(children[2]);
          });
      break;
    case Command::Kind::kWhile: RunWhile(command); break;
    case Command::Kind::kFor: RunFor(command); break;
    case Command::Kind::kCase: RunCase(command, ExpandText(command.words[0]), 0); break;
    case Command::Kind::kFunction: state_.functions[command.name] = children.data(); break;
    case Command::Kind::kTest: {
      Fields words;
      Fields patterns;
      for (const Word& word : command.words) {
        const bool is_pattern = !words.empty() && IsAmong(words.back(), "= == !=");
        patterns.push_back(is_pattern ? ExpandPattern(word) : "");
        words.push_back(is_pattern ? patterns.back() : ExpandText(word));
      }
      state_.status = RunTest(words, patterns);
      break;
    }
    case Command::Kind::kArithmetic: {
      const std::string value = Calculate(ExpandText(command.words[0]));
      state_.status = HasUnknown(value) ? Truth::Open(value) : Truth{value != "0"};
      break;
    }
  }
}

void Shell::RunAndOr(const Command& chain) {
  Run(chain.children[0]);
  for (size_t i = 1; i < chain.children.size() && state_.flow == Flow::kOnward; ++i) {
    const Action run = [&] { Run(chain.children[i]); };
    const Action skip = [] {};
    const bool is_and = chain.name[i - 1] == '&';
    Branch(state_.status, chain.children[i - 1].place, is_and ? run : skip, is_and ? skip : run);
  }
}

void Shell::RunPipeline(const Command& pipeline) {
  const std::vector<Word>& last = pipeline.children.back().words;
  if (is_capturing_ && pipeline.children.size() == 2 && last.size() == 1 && last[0].size() == 1 &&
      last[0][0].IsBare("bc")) {
    std::string outer = std::exchange(state_.output, "");
    Subshell([&] { Run(pipeline.children[0]); });
    const std::string sum = std::exchange(state_.output, std::move(outer));
    if (!RunPrinter({"bc"}, sum)) Print(Output("the output of `bc`"));
    return;
  }
  if (pipeline.children.size() == 2 && !last.empty() && last[0].size() == 1 && last[0][0].IsBare("sbatch")) {
    Command submission = pipeline.children[1];
    const std::string script = OutputOf([&] { Subshell([&] { Run(pipeline.children[0]); }); });
    submission.input =
        std::make_shared<Word>(Word{{.place = place_.Roughly(), .is_quoted = true, .text = script}});
    Subshell([&] { Run(submission); });
    return;
  }
  const bool was_capturing = std::exchange(is_capturing_, false);
  for (const Command& command : pipeline.children) Subshell([&] { Run(command); });
  is_capturing_ = was_capturing;
  if (is_capturing_) Print(Output("the output of the pipeline"));
}

// Returns whether the loop goes on.
bool Shell::RunIteration(const Command& body) {
  const size_t parked = parked_.size();
  Run(body);
  const Flow flow = state_.flow;
  const bool ends_here = (flow == Flow::kBreak || flow == Flow::kContinue) && --state_.loops_to_leave <= 0;
  if (ends_here) state_.flow = Flow::kOnward;
  Rejoin(parked, Flow::kContinue);
  return state_.flow == Flow::kOnward && flow != Flow::kBreak;
}

void Shell::RunWhile(const Command& loop) {
  const size_t parked = parked_.size();
  const auto iterate = [&] {
    if (!RunIteration(loop.children[1])) return false;
    if (loop.children.size() > 2) Run(loop.children[2]);
    return true;
  };
  // A few turns show which variables an unknown number of them would change.
  constexpr int kMostUncertainTurns = 4;
  for (int uncertain_turns = 0; uncertain_turns < kMostUncertainTurns;) {
    Run(loop.children[0]);
    const Truth truth = state_.status;
    if (truth.is_guessed() && !truth.value) NoteGuess(truth.cause);
    if (state_.flow != Flow::kOnward || (!truth.value && truth.certainty != Truth::Certainty::kUnknown))
      break;
    if (!truth.is_known() || parked_.size() > parked) ++uncertain_turns;
    if (!truth.is_known()) {
      Branch(Truth::Open(truth.cause), loop.place, iterate, [] {});
      continue;
    }
    const size_t launches = launches_.size();
    const size_t launch_count = launch_count_;
    if (!iterate()) break;
    const bool restarts_same_run = launch_count_ > launch_count && launches_.size() == launches;
    if (restarts_same_run) break;
  }
  Rejoin(parked, Flow::kBreak);
  if (state_.flow == Flow::kOnward) state_.status = {};
}

void Shell::RunFor(const Command& loop) {
  const size_t parked = parked_.size();
  bool goes_on = true;
  for (const std::string& item : Expand(loop.words)) {
    if (!MayChange(loop.name)) break;
    // An unknown word may be any number of words.
    const Truth exists = IsOneUnknown(item) ? Truth::Open(item) : Truth{};
    Branch(
        exists, loop.place,
        [&] {
          Assign(loop.name, item);
          goes_on = RunIteration(loop.children[0]);
        },
        [] {});
    if (!goes_on) break;
  }
  Rejoin(parked, Flow::kBreak);
}

void Shell::RunCase(const Command& command, const std::string& subject, size_t first_arm) {
  const Nesting nesting(depth_, report_, command.place);
  for (size_t i = first_arm; i < command.children.size(); ++i) {
    const Command& arm = command.children[i];
    Truth matches{false};
    for (const Word& pattern : arm.words) matches = Either(matches, MatchOf(ExpandPattern(pattern), subject));
    if (matches.is_known() && !matches.value) continue;
    Branch(matches, arm.place, [&] { Run(arm); }, [&] { RunCase(command, subject, i + 1); });
    return;
  }
  state_.status = {};
}

void Shell::RunAssignments(const Command& command) {
  bool substitutes = false;
  for (const Assignment& assignment : command.assignments) {
    if (!MayChange(assignment.name)) {
      state_.flow = Flow::kAbort;
      return;
    }
    Assign(assignment);
    for (const Assignment::Element& element : assignment.elements)
      substitutes |=
          std::ranges::find(element.value, Part::Kind::kCommand, &Part::kind) != element.value.end();
  }
  if (!substitutes) state_.status = {};
  if (command.assignments.empty()) Print(Output("the file's content"));
}

void Shell::RunSimple(const Command& command) {
  const Part* first =
      !command.words.empty() && command.words[0].size() == 1 ? command.words[0].data() : nullptr;
  if (first != nullptr && (first->IsBare("[") || first->IsBare("test")) &&
      !state_.functions.contains(first->text)) {
    RunPlainTest(command);
    return;
  }
  // What a script prints about its flags is not where they are set.
  const bool prints = !command.words.empty() && IsAmong(command.words[0][0].text, "echo printf");
  const bool noted_flags = std::exchange(notes_flags_, is_capturing_ || !prints);
  Fields words = Expand(command.words);
  notes_flags_ = noted_flags;
  if (command.input_file && !words.empty() && words[0] == "sbatch")
    words.push_back(ExpandText(*command.input_file));

  if (words.empty()) {
    RunAssignments(command);
    return;
  }

  std::map<std::string, std::optional<Variable>> hidden;
  Fields lent;  // Exported for this command alone.
  for (const Assignment& assignment : command.assignments) {
    if (!MayChange(assignment.name)) continue;
    const auto found = state_.variables.find(assignment.name);
    hidden.emplace(assignment.name,
                   found == state_.variables.end() ? std::nullopt : std::optional(found->second));
    Assign(assignment);
    if (state_.exported.insert(assignment.name).second) lent.push_back(assignment.name);
  }
  const std::optional<std::string> input =
      command.input ? std::optional(ExpandText(*command.input)) : std::nullopt;
  if (state_.flow != Flow::kOnward) return;
  if (const auto function = state_.functions.find(words[0]); function != state_.functions.end()) {
    if (function->second == nullptr) {
      report_.Refuse(place_, "not-known",
                     "which `" + words[0] + "` runs here depends on a condition that is not known",
                     {"decide that condition with `--assume LINE=true` or `--assume LINE=false`"});
    }
    Call(*function->second, words);
  } else if (!RunBuiltin(words, input) && !RunPrinter(words, input)) {
    RunProgram(words, input);
  }
  Restore(hidden);
  for (const std::string& name : lent) state_.exported.erase(name);
}

void Shell::Call(const Command& body, const Fields& words) {
  Fields arguments = std::exchange(state_.arguments, Fields(words.begin() + 1, words.end()));
  const bool had_users_arguments = std::exchange(state_.has_users_arguments, false);
  const bool had_split_arguments = std::exchange(state_.has_split_arguments, false);
  const size_t parked = parked_.size();
  state_.hidden.emplace_back();
  Run(body);
  if (state_.flow != Flow::kExit && state_.flow != Flow::kAbort) state_.flow = Flow::kOnward;
  Rejoin(parked, Flow::kReturn);
  parked_.resize(parked);
  Restore(state_.hidden.back());
  state_.hidden.pop_back();
  state_.arguments = std::move(arguments);
  state_.has_users_arguments = had_users_arguments;
  state_.has_split_arguments = had_split_arguments;
}

}  // namespace mplan::importer
