// Conditions whose outcome is not known. Both sides are followed, and what they disagree on becomes unknown.
#include <algorithm>
#include <utility>

#include "compiler/import/shell/shell.h"

namespace mplan::importer {

void Shell::Branch(Truth truth, Place place, const Action& if_true, const Action& if_false) {
  const std::map<int, bool>& assumptions = session_.request.assumptions;
  if (!truth.is_known() && place.file == 0) {
    const auto found = assumptions.find(report_.Locate(place).line);
    if (found != assumptions.end()) truth = {found->second};
  }
  const auto follow = [&](bool side) {
    state_.status = {side};
    (side ? if_true : if_false)();
  };
  if (truth.is_known()) {
    follow(truth.value);
    return;
  }

  State before = Snapshot();
  const size_t launches_before = launch_count_;
  follow(truth.value);
  const bool first_launched = launch_count_ > launches_before;
  if (truth.is_guessed()) {
    // A script that exits without a variable is run with it.
    if (state_.flow == Flow::kExit && !first_launched) {
      for (const Unknown* unknown : unknowns_.In(truth.cause)) required_.insert(unknown->name);
    } else if (Guess(truth.cause)) {
      NoteGuess(truth.cause);
      if (state_.status.is_known()) state_.status = {state_.status.value, truth.certainty, truth.cause};
      return;
    }
  }
  State other = std::exchange(state_, std::move(before));
  follow(!truth.value);

  if (other.flow == state_.flow) {
    Merge(other, place, truth.cause);
    return;
  }
  // The side that gets further goes on.
  if (other.flow == Flow::kOnward || state_.flow == Flow::kExit) std::swap(other, state_);
  if (other.flow != Flow::kExit) {
    parked_.push_back({std::move(other), place, truth.cause});
  } else if (launch_count_ == 0) {
    guards_.insert(report_.Where(place));
  }
}

void Shell::Merge(const State& other, Place place, const std::string& cause) {
  const auto differs = [&](const std::string& what) {
    return unknowns_.Make({.kind = Unknown::Kind::kCondition, .name = what, .place = place, .cause = cause});
  };
  std::set<std::string> names;
  for (const auto& [name, variable] : state_.variables) {
    if (!other.variables.contains(name)) names.insert(name);
  }
  for (const auto& [name, variable] : other.variables) {
    const auto found = state_.variables.find(name);
    if (found == state_.variables.end() || found->second != variable) names.insert(name);
  }
  for (const std::string& name : names) {
    const Variable mine = std::exchange(state_.variables[name], {});
    const Variable theirs = other.variables.contains(name) ? other.variables.at(name) : Variable{};
    const std::string value = differs("`" + name + "`");
    if (mine.items.size() > 1 || theirs.items.size() > 1) lists_.insert(value);
    Assign(name, value);
    state_.variables[name].is_read_only = mine.is_read_only || theirs.is_read_only;
  }
  state_.exported.insert(other.exported.begin(), other.exported.end());
  for (const auto& [name, body] : other.functions) {
    // A null body stands for a function with two definitions.
    if (const auto [found, is_new] = state_.functions.emplace(name, body); found->second != body)
      found->second = nullptr;
  }
  if (state_.arguments != other.arguments) {
    state_.arguments = {differs("`$@`")};
    state_.has_split_arguments = true;
    lists_.insert(state_.arguments[0]);
  }
  if (!other.ignores_case.is_known() || state_.ignores_case.value != other.ignores_case.value)
    state_.ignores_case = Truth::Open(differs("`nocasematch`"));
  if (state_.folder != other.folder) state_.folder = differs("the working folder");
  std::erase_if(state_.written_scripts, [&other](const auto& script) {
    return !other.written_scripts.contains(script.first) ||
           other.written_scripts.at(script.first) != script.second;
  });
  if (state_.output != other.output) state_.output = differs("the output");
  if (!state_.status.is_known() || !other.status.is_known() || state_.status.value != other.status.value)
    state_.status = Truth::Open(cause);
}

// Where a `break`, `continue` or `return` leads, the branches that took it meet the one that did not.
void Shell::Rejoin(size_t from, Flow flow) {
  for (size_t i = parked_.size(); i-- > from;) {
    if (parked_[i].state.flow != flow) continue;
    Parked parked = std::move(parked_[i]);
    parked_.erase(parked_.begin() + i);
    if (state_.flow == Flow::kExit) {
      state_ = std::move(parked.state);
      state_.flow = Flow::kOnward;
    } else {
      Merge(parked.state, parked.place, parked.cause);
    }
  }
}

void Shell::Subshell(const Action& action) {
  State outer = Snapshot();
  const size_t parked = parked_.size();
  action();
  parked_.resize(parked);
  outer.status = std::move(state_.status);
  outer.output = std::move(state_.output);
  outer.written_scripts = std::move(state_.written_scripts);
  state_ = std::move(outer);
}

}  // namespace mplan::importer
