// Follows a bash script to its launches of Megatron-LM. It starts no program and writes no file: what a
// program would have answered becomes an unknown.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compiler/import/session.h"
#include "compiler/import/shell/state.h"

namespace mplan::importer {

using Fields = std::vector<std::string>;

class Shell {
 public:
  explicit Shell(Session& session);

  // These evaluate the session's input. They refuse one without a launch, or with several to choose from.
  Launch FollowScript();
  Launch FollowFlagList();

 private:
  using Action = std::function<void()>;
  class Arithmetic;
  class Test;

  // Some expanded text, before it is split into fields.
  struct Piece {
    std::string text;
    bool is_quoted = false;
    bool splits = false;
    bool starts_field = false;  // As each of an array's items after the first does.
  };
  using Pieces = std::vector<Piece>;

  // shell.cc
  void Spend(size_t work);
  void SpendOnText(size_t size);
  State Snapshot();
  std::string Output(const std::string& description);
  void Print(const std::string& text);
  std::string OutputOf(const Action& action);
  void EnterJob(JobRequest request);
  void NoteDeadEnd(const std::string& command);
  void WarnOfUnread(const std::string& what, const std::string& hint);
  void WarnOfUnknownSettings(const std::string& builtin);
  Launch ChooseLaunch();
  Launch WithoutListStarts(Launch launch);
  [[noreturn]] void RefuseNoLaunch() const;

  // variables.cc
  std::string Absent(const std::string& name, Place place);
  std::optional<std::string> Read(const std::string& name, int64_t index, Place place);
  Fields ReadAll(const std::string& name, Place place);
  std::optional<std::string> ReadSpecial(const std::string& name, Place place);
  std::string AsPossibleList(const std::string& word);
  size_t CountedArguments();
  bool MayChange(const std::string& name);
  void MarkListStart(const std::string& name, std::string& value);
  std::optional<int64_t> IndexOf(const std::string& name, const std::string& subscript, bool adds);
  void Assign(const std::string& name, std::string value, int64_t index = 0);
  void Assign(const Assignment& assignment);
  void AssignList(const Assignment& assignment);
  void Declare(const Command& command);
  bool Declare(const std::string& name, const std::string& builtin, const std::string& options);
  void MakeReadOnly(const std::string& name);
  void Restore(const std::map<std::string, std::optional<Variable>>& hidden);
  std::optional<std::string> Guess(std::string_view text) const;
  void NoteGuess(std::string_view text);

  // expand.cc
  Fields Expand(const std::vector<Word>& words);
  std::string ExpandText(const Word& word);
  std::string ExpandPattern(const Word& word);
  void ExpandBraces(const Word& word, size_t from, Fields& fields);
  void SplitFields(const Pieces& pieces, Fields& fields);
  Pieces PiecesOf(const Word& word);
  std::string Substitute(const Part& part);
  std::string Separators();
  void NoteFlags(const Part& part);

  // parameters.cc
  Pieces ExpandParameter(const Part& part);
  Fields Lookup(const Part& part);
  std::optional<Pieces> ApplyDefault(const Part& part, const Fields& items);
  Fields Slice(const Part& part, Fields items);
  std::string Edit(const Part& part, const std::string& text);
  std::string Replace(const Part& part, const std::string& text);
  bool Match(std::string_view pattern, std::string_view text, bool ignores_case = false);

  // arithmetic.cc: a number, or an unknown.
  std::string Calculate(const std::string& expression);

  // conditions.cc
  Truth RunTest(const Fields& words, const Fields& patterns = {});
  void RunPlainTest(const Command& command);
  Truth Judge(const std::string& texts, const std::function<bool()>& verdict);
  Truth MatchOf(const std::string& pattern, const std::string& text);

  // branches.cc
  void Branch(Truth truth, Place place, const Action& if_true, const Action& if_false);
  void Merge(const State& other, Place place, const std::string& cause);
  void Rejoin(size_t from, Flow flow);
  void Subshell(const Action& action);

  // run.cc
  void RunCode(std::string_view code, Place start);
  void Run(const Command& command);
  void Dispatch(const Command& command);
  void RunAndOr(const Command& chain);
  void RunPipeline(const Command& pipeline);
  bool RunIteration(const Command& body);
  void RunWhile(const Command& loop);
  void RunFor(const Command& loop);
  void RunCase(const Command& command, const std::string& subject, size_t first_arm);
  void RunAssignments(const Command& command);
  void RunSimple(const Command& command);
  void Call(const Command& body, const Fields& words);

  // builtins.cc
  bool RunBuiltin(const Fields& words, const std::optional<std::string>& input);
  bool RunPrinter(const Fields& words, const std::optional<std::string>& input);
  void Leave(const Fields& words);
  void RunComposed(const std::string& code, const std::string& runner);
  void Set(const Fields& words);
  void Shift(int64_t count);
  void Shopt(const Fields& words);
  void Unset(const Fields& words);
  void ReadInto(const Fields& words, const std::optional<std::string>& input);
  void Printf(Fields words);
  std::string Absolute(const std::string& path) const;

  // programs.cc
  void RunProgram(const Fields& words, const std::optional<std::string>& input);
  bool FollowShell(const Fields& words, size_t at, const std::optional<std::string>& input);
  void InChildShell(const Fields& launcher, const Fields& arguments, const Action& action);
  std::optional<int> LoadFile(const std::string& path);
  bool RunFile(const std::string& path);
  void Source(const Fields& words);
  void RecordRenamedLaunch(const Fields& words);
  void RecordLaunch(const Fields& launcher, const Fields& arguments,
                    const std::string& renamed_entry_point = "");
  bool LaunchesGpt() const;

  // submissions.cc
  struct Submission;
  void NoteSubmission(const Fields& words, const std::optional<std::string>& input);
  void FollowSubmissions();
  void Follow(const Submission& submission);
  void PassOnVariables(const std::string& list);

  // writes.cc
  std::string FileIdentity(const std::string& path);
  void NoteWrite(const std::string& path);
  void RunRedirected(const Command& command);
  void NoteWrites(const Fields& words);
  bool IsWritten(const std::string& path);

  // A branch that left a loop or a function, while the other went on.
  struct Parked {
    State state;
    Place place;
    std::string cause;
  };

  // A call of `sbatch`, and all that its job starts from.
  struct Submission {
    Fields words;  // After `sbatch`.
    std::optional<std::string> input;
    State state;
    Place place;
    std::map<std::string, Place> flag_places;
    bool follows_unread_file = false;
  };

  Session& session_;
  Report& report_ = session_.report;
  Unknowns& unknowns_ = session_.unknowns;
  JobRequest job_request_;
  JobEnvironment job_;
  State state_;
  std::vector<Parked> parked_;
  std::deque<Command> lines_;  // Functions point into them.
  std::map<std::string, int> files_;
  std::set<std::string> written_;
  std::set<std::string> lists_;  // Unknowns that stand for any number of words.
  Place place_;                  // Of the command that is running.
  size_t work_ = 0;
  int depth_ = 0;
  bool is_capturing_ = false;
  bool notes_flags_ = true;

  Fields launcher_;  // The words that led to this shell.
  std::map<std::string, Place> flag_places_;
  std::vector<Submission> submissions_;  // Not yet followed.
  std::vector<Launch> launches_;
  size_t launch_count_ = 0;  // Repeats included.

  std::set<std::string> taken_as_unset_;
  std::set<std::string> required_;  // The script exits without them, so they must be set.
  std::set<std::string> guards_;
  bool has_unread_file_ = false;
  std::optional<Place> exit_;
  std::vector<std::pair<Place, std::string>> dead_ends_;       // Commands that might hide the launch.
  std::optional<std::pair<Place, std::string>> other_model_;   // An entry point that trains no GPT.
  std::optional<std::pair<Place, std::string>> unrecognised_;  // One without Megatron-LM's flags.
};

}  // namespace mplan::importer
