// Bash's own commands, and the few programs whose output follows from their arguments.
#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "compiler/config/text.h"
#include "compiler/import/files.h"
#include "compiler/import/shell/shell.h"

namespace mplan::importer {
namespace {

std::optional<int64_t> SmallInteger(const std::string& text) {
  const std::optional<double> number = ParseNumber(text);
  if (!number || text.size() > 15 || text.find_first_not_of("-0123456789") != std::string::npos)
    return std::nullopt;
  return static_cast<int64_t>(*number);
}

Fields Operands(const Fields& words) {
  Fields operands(words.begin() + 1, words.end());
  std::erase_if(operands,
                [](const std::string& word) { return word.starts_with('-') && !SmallInteger(word); });
  return operands;
}

std::string WithoutFinalSlashes(std::string path) {
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return path;
}

std::string DirName(const std::string& path) {
  if (HasUnknown(BaseName(path))) return path + "/..";
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "." : WithoutFinalSlashes(path.substr(0, slash + 1));
}

// One %s or %d of printf, with a width such as the 05 of %05d.
std::optional<std::string> Convert(char conversion, const std::string& width, const std::string& value) {
  if (width.empty() && (conversion == 's' || (conversion == 'd' && SmallInteger(value)))) return value;
  const std::optional<int64_t> number = SmallInteger(value);
  if (conversion != 'd' || !number || width.size() > 2) return std::nullopt;
  const int size = std::max(std::stoi(width), 1);
  return width[0] == '0' ? fmt::format("{:0{}}", *number, size) : fmt::format("{:{}}", *number, size);
}

// Whether `expr`, `bc` and bash agree on it: whole numbers, none with a leading 0, and the basic operations.
bool IsPlainSum(const std::string& text) {
  if (text.find_first_not_of("0123456789 +-*/%()") != std::string::npos) return false;
  bool wants_number = true;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == ' ') continue;
    if ((IsDigit(c) || c == '(') != wants_number) return false;
    depth += c == '(' ? 1 : c == ')' ? -1 : 0;
    const size_t digits = std::min(text.find_first_not_of("0123456789", i), text.size()) - i;
    if (depth < 0 || digits > 15 || (c == '0' && digits > 1)) return false;
    i += std::max<size_t>(digits, 1) - 1;
    wants_number = digits == 0 && c != ')';
  }
  return !wants_number && depth == 0;
}

// What `expr` or `bc` is asked to work out; empty for any other command.
std::string SumFor(const Fields& words, const std::optional<std::string>& input) {
  if (words[0] == "bc" && words.size() == 1 && input)
    return std::string(Trim(input->substr(0, input->find_last_not_of('\n') + 1)));
  const auto is_token = [](const std::string& word) { return word.size() == 1 || SmallInteger(word); };
  const Fields rest(words.begin() + 1, words.end());
  return words[0] == "expr" && std::ranges::all_of(rest, is_token) ? Join(rest, " ") : "";
}

}  // namespace

std::string Shell::Absolute(const std::string& path) const {
  const std::string joined = InFolder(state_.folder, path);
  if (!HasUnknown(joined)) return WithoutFinalSlashes(std::filesystem::path(joined).lexically_normal());
  Fields steps;
  for (const std::string_view step : Split(joined, "/")) {
    if (steps.empty() || (!step.empty() && step != ".")) steps.emplace_back(step);
  }
  return Join(steps, "/");
}

void Shell::Leave(const Fields& words) {
  const std::string operand = words.size() > 1 ? words[1] : "";
  if (words[0] == "break" || words[0] == "continue") {
    state_.flow = words[0] == "break" ? Flow::kBreak : Flow::kContinue;
    state_.loops_to_leave = SmallInteger(operand).value_or(1);
    return;
  }
  if (!operand.empty()) state_.status = HasUnknown(operand) ? Truth::Open(operand) : Truth{operand == "0"};
  state_.flow = words[0] == "exit" ? Flow::kExit : Flow::kReturn;
  if (words[0] == "exit") exit_ = place_;
}

void Shell::RunComposed(const std::string& code, const std::string& runner) {
  for (const std::string_view command : Split(code, ";\n")) {
    const std::string_view text = Trim(command);
    const size_t end = text.find_first_of("= \t");
    const bool assigns = end != std::string_view::npos && text[end] == '=';
    if (assigns ? HasUnknown(text.substr(0, end)) : HasUnknown(text) && Trim(WithoutUnknowns(text)).empty()) {
      WarnOfUnknownSettings(runner);
      break;
    }
  }
  RunCode(code, place_.Roughly());
}

void Shell::Set(const Fields& words) {
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (word == "--" || (!word.starts_with('-') && !word.starts_with('+'))) {
      state_.arguments.assign(words.begin() + i + (word == "--" ? 1 : 0), words.end());
      state_.has_users_arguments = false;
      state_.has_split_arguments = true;
      return;
    }
    const bool names_option = word.ends_with('o') && ++i < words.size();
    if (word.find('a') != std::string::npos || (names_option && words[i] == "allexport"))
      state_.exports_all = word[0] == '-';
  }
}

void Shell::Shift(int64_t count) {
  Fields& arguments = state_.arguments;
  Spend(arguments.size());
  const auto counted = static_cast<int64_t>(CountedArguments());
  if (state_.has_split_arguments && counted < std::ssize(arguments) && count > counted) {
    arguments = {unknowns_.Derive(arguments[counted], place_)};
    lists_.insert(arguments[0]);
    state_.status = Truth::Open(arguments[0]);
    return;
  }
  state_.status = {count >= 0 && count <= std::ssize(arguments)};
  if (state_.status.value) arguments.erase(arguments.begin(), arguments.begin() + count);
}

void Shell::Shopt(const Fields& words) {
  if (std::ranges::find(words, "nocasematch") == words.end()) return;
  std::string options;
  for (const std::string& word : words) options += word.starts_with('-') ? word : "";
  if (options.find_first_of("su") == std::string::npos) {
    state_.status = state_.ignores_case;
    Print(Output("the output of `shopt`"));
  } else {
    state_.ignores_case = {options.find('s') != std::string::npos};
  }
}

void Shell::Unset(const Fields& words) {
  for (const std::string& operand : Operands(words)) {
    const std::string variable = operand.substr(0, NameSize(operand));
    if (!MayChange(variable)) continue;
    if (variable == operand) {
      state_.variables[variable] = {};
      state_.exported.erase(variable);
    } else if (operand.ends_with(']') && operand[variable.size()] == '[') {
      const std::string subscript = operand.substr(variable.size() + 1, operand.size() - variable.size() - 2);
      state_.variables[variable].items.erase(IndexOf(variable, subscript, /*adds=*/false).value_or(-1));
    }
  }
}

// Only a here-document or here-string that goes to one variable, or one array, is known.
void Shell::ReadInto(const Fields& words, const std::optional<std::string>& input) {
  Fields names;
  bool is_array = false;
  bool reads_all = false;
  bool is_known = words[0] == "read" && input.has_value();
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (IsName(word)) names.push_back(word);
    if (!word.starts_with('-')) continue;
    is_array |= word.ends_with('a');
    reads_all |= word.ends_with('d') && i + 1 < words.size() && words[i + 1].empty();
    is_known &= word.find_first_not_of(reads_all ? "-rad" : "-ra") == std::string::npos;
  }
  if (std::erase_if(names, [this](const std::string& name) { return !MayChange(name); }) > 0) {
    if (names.empty()) return;
    is_known = false;
  }
  if (!is_known || names.size() != 1) {
    const std::string unknown = Output(fmt::format("the result of `{}`", words[0]));
    if (is_array || words[0] != "read") lists_.insert(unknown);
    for (const std::string& name : names) {
      state_.variables[name] = {};
      Assign(name, unknown);
    }
    state_.status = Truth::Open(unknown);
    return;
  }
  std::string text = reads_all ? *input : input->substr(0, input->find('\n'));
  Fields items;
  if (is_array) {
    SplitFields({{.text = text, .splits = true}}, items);
  } else {
    const std::string blanks = Separators().find(' ') == std::string::npos ? "" : " \t\n";
    text.erase(text.find_last_not_of(blanks) + 1);
    items = {text.erase(0, text.find_first_not_of(blanks))};
  }
  state_.variables[names[0]] = {};
  for (size_t i = 0; i < items.size(); ++i) Assign(names[0], items[i], static_cast<int64_t>(i));
  state_.status = {!reads_all};
}

bool Shell::RunBuiltin(const Fields& words, const std::optional<std::string>& input) {
  const std::string& name = words[0];
  const Fields rest(words.begin() + 1, words.end());
  if (IsAmong(name, "exit return break continue")) {
    Leave(words);
    return true;
  }
  if (name == "eval") {
    RunComposed(Join(rest, " "), name);
    return true;
  }
  state_.status = {};
  if (name == "source" || name == ".") {
    Source(words);
  } else if (name == "test" || name == "[") {
    state_.status = RunTest({rest.begin(), rest.end() - (name == "[" && !rest.empty() ? 1 : 0)});
  } else if (name == "false") {
    state_.status = {false};
  } else if (name == "set") {
    Set(words);
  } else if (name == "shift") {
    Shift(rest.empty() ? 1 : SmallInteger(rest[0]).value_or(-1));
  } else if (name == "shopt") {
    Shopt(rest);
  } else if (name == "unset") {
    Unset(words);
  } else if (name == "let") {
    for (const std::string& expression : rest) Calculate(expression);
  } else if (name == "cd" || name == "pushd") {
    const Fields operands = Operands(words);
    if (name == "pushd") state_.folders.push_back(state_.folder);
    const std::string previous = state_.folder;
    state_.folder = Absolute(
        !operands.empty() ? operands[0] : Read(rest.empty() ? "HOME" : "OLDPWD", 0, place_).value_or(""));
    SpendOnText(8 * state_.folder.size());
    Assign("OLDPWD", previous);
  } else if (name == "popd" && !state_.folders.empty()) {
    state_.folder = state_.folders.back();
    state_.folders.pop_back();
  } else if (IsAmong(name, "read mapfile readarray")) {
    ReadInto(words, input);
  } else if (name == "getopts" && rest.size() == 2) {
    const bool has_options = !state_.arguments.empty() && state_.arguments[0].starts_with('-');
    if (has_options)
      report_.Refuse(place_, "shell-syntax", "the importer cannot follow `getopts` with options");
    Assign("OPTIND", "1");
    state_.status = {false};
  } else {
    return IsAmong(name, ": true trap wait ulimit umask alias");
  }
  return true;
}

void Shell::Printf(Fields words) {
  const bool assigns = words.size() > 3 && words[1] == "-v";
  const std::string variable = assigns ? words[2] : "";
  words.erase(words.begin(), words.begin() + (assigns ? 3 : 1));
  if (!words.empty() && words[0] == "--") words.erase(words.begin());
  if (words.empty() || (!assigns && !is_capturing_)) return;
  const std::string& format = words[0];
  std::string text;
  size_t next = 1;
  do {
    Spend(format.size());
    for (size_t i = 0; i < format.size(); ++i) {
      const std::string_view pair = std::string_view(format).substr(i, 2);
      if (IsAmong(pair, R"(%% \n \t \\)")) {
        text += pair[1] == 'n' ? '\n' : pair[1] == 't' ? '\t' : pair[1];
        ++i;
      } else if (format[i] == '%') {
        const size_t end = std::min(format.find_first_not_of("0123456789", i + 1), format.size());
        const std::string value = next < words.size() ? words[next] : "";
        const auto converted = Convert(format[end], format.substr(i + 1, end - i - 1), value);
        text += converted ? *converted : Output("the output of `printf`");
        ++next;
        i = end + std::max<size_t>(MarkerSize(std::string_view(format).substr(end)), 1) - 1;
      } else {
        text += format[i];
      }
    }
  } while (next > 1 && next < words.size());
  if (HasUnknown(variable)) {
    WarnOfUnknownSettings("printf -v");
  } else {
    assigns ? Assign(variable, text) : Print(text);
  }
}

bool Shell::RunPrinter(const Fields& words, const std::optional<std::string>& input) {
  const std::string& name = words[0];
  const Fields operands = Operands(words);
  const std::string path = operands.empty() ? "" : WithoutFinalSlashes(operands[0]);
  if (name == "echo") {
    const bool has_option = words.size() > 1 && IsAmong(words[1], "-n -e -ne -en");
    const std::string text = Join({words.begin() + (has_option ? 2 : 1), words.end()}, " ");
    const bool escapes = has_option && words[1] != "-n" && text.find('\\') != std::string::npos;
    Print(escapes ? Output("the output of `echo -e`") : text + (has_option && words[1] != "-e" ? "" : "\n"));
  } else if (name == "printf") {
    Printf(words);
  } else if (name == "cat" && words.size() == 1 && input) {
    Print(*input);
  } else if (name == "pwd") {
    Print(state_.folder + "\n");
  } else if (name == "dirname" && operands.size() == 1) {
    Print(DirName(path) + "\n");
  } else if (name == "basename" && !path.empty() && !HasUnknown(BaseName(path))) {
    const std::string base = BaseName(path);
    const bool has_suffix = operands.size() > 1 && base != operands[1] && base.ends_with(operands[1]);
    Print(base.substr(0, base.size() - (has_suffix ? operands[1].size() : 0)) + "\n");
  } else if (operands.size() == 1 && (name == "realpath" || (name == "readlink" && words[1] == "-f"))) {
    Print(Absolute(path) + "\n");
  } else if (name == "seq" && !operands.empty() && operands.size() + 1 == words.size() &&
             std::ranges::all_of(operands,
                                 [](const std::string& word) { return SmallInteger(word).has_value(); })) {
    const int64_t step = operands.size() > 2 ? *SmallInteger(operands[1]) : 1;
    const int64_t last = *SmallInteger(operands.back());
    std::string text;
    for (int64_t i = operands.size() > 1 ? *SmallInteger(operands[0]) : 1; step < 0 ? i >= last : i <= last;
         i += step) {
      Spend(10);
      text += std::to_string(i) + "\n";
    }
    Print(text);
  } else if (const std::string sum = SumFor(words, input); IsPlainSum(sum)) {
    const std::string result = Calculate(sum);
    Print(result + "\n");
    state_.status = {name == "bc" || result != "0"};
    return true;
  } else {
    return false;
  }
  state_.status = {};
  return true;
}

}  // namespace mplan::importer
