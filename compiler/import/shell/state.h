#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compiler/import/shell/syntax.h"

namespace mplan::importer {

// Whether a command succeeds.
struct Truth {
  enum class Certainty : uint8_t {
    kKnown,
    kGuessed,  // It holds if the variables in `cause` are unset, as they seem to be.
    kUnknown,
  };

  bool value = true;
  Certainty certainty = Certainty::kKnown;
  std::string cause;

  static Truth Open(std::string cause) { return {false, Certainty::kUnknown, std::move(cause)}; }

  bool is_known() const { return certainty == Certainty::kKnown; }
  bool is_guessed() const { return certainty == Certainty::kGuessed; }
  Truth operator!() const { return {!value, certainty, cause}; }
};

Truth Both(const Truth& a, const Truth& b);
inline Truth Either(const Truth& a, const Truth& b) { return !Both(!a, !b); }

// A scalar is item 0. Without items, the variable is known to be unset.
struct Variable {
  std::map<int64_t, std::string> items;
  std::map<std::string, int64_t> keys;  // Of an associative array.
  bool is_associative = false;
  bool is_integer = false;
  bool is_read_only = false;

  bool operator==(const Variable&) const = default;
};

// After kAbort, bash goes on with the script's next line that is inside no other command.
enum class Flow : uint8_t { kOnward, kBreak, kContinue, kReturn, kAbort, kExit };

// All that a branch or a subshell may change.
struct State {
  std::map<std::string, Variable> variables;
  std::set<std::string> exported;
  bool exports_all = false;
  Truth ignores_case{false};                                           // shopt nocasematch
  std::vector<std::map<std::string, std::optional<Variable>>> hidden;  // By each call's locals.
  std::map<std::string, const Command*> functions;
  std::string script;  // $0
  std::vector<std::string> arguments;
  bool has_users_arguments = true;
  bool has_split_arguments = false;  // As by `set`, so that those after a list have no known position.
  std::string folder;
  std::vector<std::string> folders;                    // Left by pushd.
  std::string output;                                  // So far, of the innermost command substitution.
  std::map<std::string, std::string> written_scripts;  // Their texts, by absolute path.
  Truth status;
  Flow flow = Flow::kOnward;
  int64_t loops_to_leave = 0;
};

}  // namespace mplan::importer
