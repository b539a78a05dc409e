#include <algorithm>
#include <charconv>

#include "compiler/config/text.h"
#include "compiler/import/secrets.h"
#include "compiler/import/shell/shell.h"

namespace mplan::importer {
namespace {

int64_t NextIndex(const Variable& variable) {
  constexpr int64_t kLastIndex = int64_t{1} << 62;
  return variable.items.empty() ? 0 : std::min(variable.items.rbegin()->first, kLastIndex) + 1;
}

}  // namespace

// The unknown for a variable that the script has not set.
std::string Shell::Absent(const std::string& name, Place place) {
  const bool is_provided = IsAmong(name, "HOME USER PWD PATH HOSTNAME") ||
                           job_.prefixes.contains(name.substr(0, name.find('_') + 1));
  return unknowns_.Make(
      {.kind = is_provided ? Unknown::Kind::kProvided : Unknown::Kind::kUnset, .name = name, .place = place});
}

// For a word that bash would split. The environment's variables are taken to be one word, but not a file's.
std::string Shell::AsPossibleList(const std::string& word) {
  if (!has_unread_file_ || !IsOneUnknown(word)) return word;
  Unknown unknown = *unknowns_.In(word)[0];
  if (unknown.kind != Unknown::Kind::kUnset) return word;
  unknown.may_be_list = true;
  return unknowns_.Make(std::move(unknown));
}

// How many come before the first that may be any number of words.
size_t Shell::CountedArguments() {
  Spend(state_.arguments.size() / 4);
  const auto is_list = [this](const std::string& word) {
    return IsOneUnknown(word) && lists_.contains(word);
  };
  return std::ranges::find_if(state_.arguments, is_list) - state_.arguments.begin();
}

std::optional<std::string> Shell::ReadSpecial(const std::string& name, Place place) {
  if (name == "0") return state_.script;
  const size_t counted = CountedArguments();
  const bool has_list = counted < state_.arguments.size();
  if (name == "#")
    return has_list ? unknowns_.Derive(state_.arguments[counted], place) : std::to_string(counted);
  if (name == "?" && state_.status.is_known()) return state_.status.value ? "0" : "1";
  if (!IsDigit(name[0])) return Output("`$" + name + "`");
  size_t number = 0;
  std::from_chars(name.data(), name.data() + name.size(), number);
  if (has_list && state_.has_split_arguments && number > counted)
    return unknowns_.Derive(state_.arguments[counted], place);
  if (number > 0 && number <= state_.arguments.size()) return state_.arguments[number - 1];
  if (!state_.has_users_arguments) return std::nullopt;
  return unknowns_.Make({.kind = Unknown::Kind::kArgument, .name = name, .place = place});
}

std::optional<std::string> Shell::Read(const std::string& name, int64_t index, Place place) {
  if (!IsName(name) || IsAmong(name, "RANDOM SECONDS LINENO PPID UID EUID")) return ReadSpecial(name, place);
  if (name == "PWD") return state_.folder;
  const auto found = state_.variables.find(name);
  if (found == state_.variables.end()) return Absent(name, place);
  const Variable& variable = found->second;
  // An unknown item may stand for any number of them, so those after it cannot be counted.
  if (index != 0 && !variable.is_associative) {
    Spend(variable.items.size() / 16);
    for (const auto& [position, item] : variable.items) {
      if (IsOneUnknown(item) && (index < 0 || position < index)) return unknowns_.Derive(item, place);
    }
  }
  const auto item =
      variable.items.find(index < 0 && !variable.is_associative ? index + NextIndex(variable) : index);
  if (item == variable.items.end()) return std::nullopt;
  SpendOnText(item->second.size());
  // A secret's value never leaves its variable, so it cannot reach a path or a message.
  if (IsSecret(name, item->second, state_.exported.contains(name)))
    return unknowns_.Make({.kind = Unknown::Kind::kProvided, .name = name, .place = place});
  return item->second;
}

Fields Shell::ReadAll(const std::string& name, Place place) {
  if (!IsName(name)) return state_.arguments;
  const auto found = state_.variables.find(name);
  if (found == state_.variables.end()) return {AsPossibleList(Absent(name, place))};
  Fields items;
  for (const auto& [index, item] : found->second.items) {
    SpendOnText(item.size());
    items.push_back(index == 0 ? Read(name, 0, place).value_or("") : item);
  }
  return items;
}

// Nothing if it is not known. A key that an associative array lacks gives -1.
std::optional<int64_t> Shell::IndexOf(const std::string& name, const std::string& subscript, bool adds) {
  const auto found = state_.variables.find(name);
  if (found == state_.variables.end() || !found->second.is_associative) {
    const std::string number = Calculate(subscript);
    return HasUnknown(number) ? std::nullopt : std::optional<int64_t>(std::stoll(number));
  }
  if (HasUnknown(subscript)) return std::nullopt;
  std::map<std::string, int64_t>& keys = found->second.keys;
  if (adds) keys.emplace(subscript, std::ssize(keys));
  return keys.contains(subscript) ? keys[subscript] : -1;
}

// Otherwise the command fails.
bool Shell::MayChange(const std::string& name) {
  const auto found = state_.variables.find(name);
  if (found == state_.variables.end() || !found->second.is_read_only) return true;
  Spend(100);
  report_.Warn(place_, "read-only", "`" + name + "` is read-only, so bash fails here and it keeps its value");
  state_.status = {false};
  return false;
}

// Notes it if the value starts with what the variable held before, and the script has not set that.
void Shell::MarkListStart(const std::string& name, std::string& value) {
  const size_t size = MarkerSize(value);
  if (size == 0 || required_.contains(name)) return;
  const Unknown& first = *unknowns_.In(value.substr(0, size))[0];
  if (first.kind != Unknown::Kind::kUnset || first.name != name || first.starts_list) return;
  if (value.find(value.substr(0, size), size) != std::string::npos) return;
  value.replace(0, size,
                unknowns_.Make({.kind = first.kind, .name = name, .place = place_, .starts_list = true}));
}

void Shell::Assign(const std::string& name, std::string value, int64_t index) {
  SpendOnText(value.size());
  if (!MayChange(name)) return;
  // X="$X more" and X="${X}more " build a list, unlike X=$X/more and X=$X:more.
  const size_t blank = value.find_first_of(" \t\n");
  if (blank != std::string::npos &&
      (blank == MarkerSize(value) || value.ends_with(' ') || value.ends_with('\n')))
    MarkListStart(name, value);
  if (state_.variables[name].is_integer) value = Calculate(value);
  if (HasUnknown(value)) {
    unknowns_.NoteHolder(value, name);
    // `--env` also answers for a variable that the script computes.
    const auto given = session_.request.environment.find(name);
    if (given != session_.request.environment.end()) value = given->second;
  }
  Variable& variable = state_.variables[name];
  variable.items[index < 0 ? index + NextIndex(variable) : index] = std::move(value);
  if (state_.exports_all) state_.exported.insert(name);
}

void Shell::Assign(const Assignment& assignment) {
  if (assignment.is_list) {
    AssignList(assignment);
    return;
  }
  const std::string& name = assignment.name;
  const Assignment::Element& element = assignment.elements[0];
  std::string value = ExpandText(element.value);
  const std::string subscript = element.index ? ExpandText(*element.index) : "0";
  const std::optional<int64_t> index = element.index ? IndexOf(name, subscript, /*adds=*/true) : 0;
  if (!index) {
    state_.variables[name] = {{{0, unknowns_.Derive(subscript, place_)}}};
    return;
  }
  if (assignment.appends && state_.variables.contains(name)) {
    const char* operation = state_.variables[name].is_integer ? "+" : "";
    value = Read(name, *index, place_).value_or("") + operation + value;
  }
  Assign(name, std::move(value), *index);
}

void Shell::AssignList(const Assignment& assignment) {
  const std::string& name = assignment.name;
  std::vector<std::pair<std::optional<std::string>, std::string>> items;
  for (const Assignment::Element& element : assignment.elements) {
    if (element.index) {
      items.emplace_back(ExpandText(*element.index), ExpandText(element.value));
      continue;
    }
    for (std::string& field : Expand({element.value})) items.emplace_back(std::nullopt, std::move(field));
  }
  if (items.size() > 1 && IsOneUnknown(items[0].second)) MarkListStart(name, items[0].second);
  if (!assignment.appends) state_.variables[name] = {.is_associative = state_.variables[name].is_associative};
  for (auto& [subscript, value] : items) {
    const std::optional<int64_t> index =
        subscript ? IndexOf(name, *subscript, /*adds=*/true) : NextIndex(state_.variables[name]);
    if (!index) {
      state_.variables[name] = {{{0, unknowns_.Derive(*subscript, place_)}}};
      return;
    }
    Assign(name, std::move(value), *index);
  }
}

// Returns whether the name may be declared.
bool Shell::Declare(const std::string& name, const std::string& builtin, const std::string& options) {
  const auto has = [&options](char option) { return options.find(option) != std::string::npos; };
  const bool is_local = !state_.hidden.empty() && IsAmong(builtin, "local declare typeset") && !has('g');
  if (is_local && !state_.hidden.back().contains(name)) {
    if (!MayChange(name)) return false;
    const auto found = state_.variables.find(name);
    state_.hidden.back()[name] =
        found == state_.variables.end() ? std::nullopt : std::optional(std::move(found->second));
    state_.variables[name] = {};
  }
  if (builtin == "export" || has('x')) state_.exported.insert(name);
  if (builtin == "export" && has('n')) state_.exported.erase(name);
  if (has('a')) state_.variables.try_emplace(name);
  if (has('A')) state_.variables[name].is_associative = true;
  if (has('i')) state_.variables[name].is_integer = true;
  return true;
}

void Shell::MakeReadOnly(const std::string& name) {
  if (!state_.variables.contains(name)) state_.variables[name] = {{{0, Absent(name, place_)}}};
  state_.variables[name].is_read_only = true;
}

void Shell::Declare(const Command& command) {
  const Fields words = Expand(command.words);
  std::string options;
  for (const std::string& word : words) options += word.starts_with('-') ? word : "";
  state_.status = {};
  if (options.find_first_of("fFp") != std::string::npos) return;
  if (words[0] != "export" && options.find_first_of("nlu") != std::string::npos)
    report_.Refuse(place_, "shell-syntax", "the importer cannot follow `declare` with -n, -l or -u");

  // All values are expanded before the first is assigned.
  std::vector<Assignment> assignments = command.assignments;
  const auto literal = [this](std::string text) {
    return Word{{.place = place_.Roughly(), .is_quoted = true, .text = std::move(text)}};
  };
  for (Assignment& assignment : assignments) {
    std::vector<Assignment::Element> expanded;
    for (const Assignment::Element& element : assignment.elements) {
      const bool splits = assignment.is_list && !element.index;
      for (const std::string& value : splits ? Expand({element.value}) : Fields{ExpandText(element.value)})
        expanded.push_back({element.index, literal(value)});
    }
    assignment.elements = std::move(expanded);
  }
  state_.status = {};
  const bool is_read_only = words[0] == "readonly" || options.find('r') != std::string::npos;
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string name = words[i].substr(0, words[i].find('='));
    if (name == words[i] && IsName(name) && Declare(name, words[0], options) && is_read_only)
      MakeReadOnly(name);
    if (name != words[i] && IsName(name))
      assignments.push_back(
          {.name = name, .elements = {{nullptr, literal(words[i].substr(name.size() + 1))}}});
    if (HasUnknown(name)) WarnOfUnknownSettings(words[0]);
  }
  for (const Assignment& assignment : assignments) {
    if (!Declare(assignment.name, words[0], options) || !MayChange(assignment.name)) continue;
    Assign(assignment);
    if (is_read_only) MakeReadOnly(assignment.name);
  }
}

void Shell::Restore(const std::map<std::string, std::optional<Variable>>& hidden) {
  for (const auto& [name, variable] : hidden) {
    state_.variables.erase(name);
    if (variable) state_.variables[name] = *variable;
  }
}

// The text as it is if the user's shell sets none of its variables; nothing if it has other unknowns.
std::optional<std::string> Shell::Guess(std::string_view text) const {
  for (const Unknown* unknown : unknowns_.In(text)) {
    const bool may_be_unset =
        unknown->kind == Unknown::Kind::kUnset || unknown->kind == Unknown::Kind::kArgument;
    if (!may_be_unset || required_.contains(unknown->name)) return std::nullopt;
  }
  return WithoutUnknowns(text);
}

void Shell::NoteGuess(std::string_view text) {
  for (const Unknown* unknown : unknowns_.In(text)) taken_as_unset_.insert(unknown->name);
}

}  // namespace mplan::importer
