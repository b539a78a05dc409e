// ${NAME} and its operators.
#include <fnmatch.h>

#include <algorithm>

#include "compiler/config/text.h"
#include "compiler/import/shell/shell.h"

namespace mplan::importer {
namespace {

// How much of the pattern matches this one character; 0 if it does not.
size_t MatchOne(std::string_view pattern, char c, bool ignores_case) {
  const auto is_it = [&](char other) {
    return other == c || (ignores_case && IsLetter(c) && (other ^ 0x20) == c);
  };
  if (pattern[0] == '?') return 1;
  if (pattern[0] == '\\' && pattern.size() > 1) return is_it(pattern[1]) ? 2 : 0;
  if (pattern[0] == '[') {
    constexpr size_t kLongestSet = 100;
    const std::string_view set = pattern.substr(0, kLongestSet);
    size_t end = set.find(']', set.starts_with("[!") || set.starts_with("[^") ? 3 : 2);
    while (end != std::string_view::npos && set[end - 1] == ':' &&
           set.rfind("[:", end) != std::string_view::npos)
      end = set.find(']', end + 1);
    if (end != std::string_view::npos) {
      const std::string whole(set.substr(0, end + 1));
      return fnmatch(whole.c_str(), std::string(1, c).c_str(), ignores_case ? FNM_CASEFOLD : 0) == 0 ? end + 1
                                                                                                     : 0;
    }
  }
  return is_it(pattern[0]) ? 1 : 0;
}

std::string ChangeCase(std::string text, const std::string& operation) {
  const size_t count = operation.size() == 2 ? text.size() : std::min<size_t>(text.size(), 1);
  for (size_t i = 0; i < count; ++i) {
    if (IsLetter(text[i]))
      text[i] = static_cast<char>(operation[0] == '^' ? text[i] & ~0x20 : text[i] | 0x20);
  }
  return text;
}

bool IsPlain(std::string_view pattern) { return pattern.find_first_of("*?[\\") == std::string_view::npos; }

}  // namespace

bool Shell::Match(std::string_view pattern, std::string_view text, bool ignores_case) {
  size_t at = 0;
  size_t after_star = std::string_view::npos;
  size_t star_end = 0;
  Spend(1);
  for (size_t i = 0; i < text.size();) {
    Spend(1);
    if (at < pattern.size() && pattern[at] == '*') {
      after_star = ++at;
      star_end = i;
      if (at == pattern.size()) return true;
    } else if (const size_t size =
                   at < pattern.size() ? MatchOne(pattern.substr(at), text[i], ignores_case) : 0;
               size > 0) {
      at += size;
      ++i;
    } else if (after_star != std::string_view::npos) {
      at = after_star;
      i = ++star_end;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at) == std::string_view::npos;
}

// No items if it is unset.
Fields Shell::Lookup(const Part& part) {
  std::string name = part.text;
  if (part.prefix == '!' && part.all != 0 && state_.variables.contains(name)) {
    const Variable& variable = state_.variables[name];
    Fields keys;
    for (const auto& [key, index] : variable.keys) keys.push_back(key);
    for (const auto& [index, item] : variable.items) {
      if (IsOneUnknown(item)) return {unknowns_.Derive(item, part.place)};
      if (!variable.is_associative) keys.push_back(std::to_string(index));
    }
    return keys;
  }
  if (part.prefix == '!') {
    name = Read(name, 0, part.place).value_or("");
    const bool is_list = name.ends_with("[@]") && IsName(name.substr(0, name.size() - 3));
    if (is_list) return ReadAll(name.substr(0, name.size() - 3), part.place);
    if (name.empty() || (!IsName(name) && !std::ranges::all_of(name, IsDigit)))
      return {HasUnknown(name) ? unknowns_.Derive(name, part.place) : Output("the indirect variable")};
  }
  if (part.all != 0) return ReadAll(name, part.place);
  const std::string subscript = part.index ? ExpandText(*part.index) : "";
  const std::optional<int64_t> index = part.index ? IndexOf(name, subscript, /*adds=*/false) : 0;
  if (!index)
    return {unknowns_.Derive(Calculate(HasUnknown(subscript) ? "0" : subscript) + subscript, part.place)};
  const std::optional<std::string> value = Read(name, *index, part.place);
  return value ? Fields{*value} : Fields{};
}

// For -, =, ? and +. Nothing if the variable's own value stands.
std::optional<Shell::Pieces> Shell::ApplyDefault(const Part& part, const Fields& items) {
  const char operation = part.operation.back();
  const std::string value = Join(items, " ");
  const bool seems_unset = HasUnknown(value) && Guess(value) == "";
  if (operation == '?' && seems_unset) {
    for (const Unknown* unknown : unknowns_.In(value)) required_.insert(unknown->name);
    return std::nullopt;
  }
  if (seems_unset) NoteGuess(value);
  const bool is_missing = items.empty() || seems_unset || (part.operation[0] == ':' && value.empty());
  if (operation == '+' && is_missing) return Pieces{{"", part.is_quoted && part.all != '@'}};
  if (operation == '+' && IsOneUnknown(value) && !unknowns_.In(value)[0]->IsVariable())
    return Pieces{{unknowns_.Derive(value, part.place)}};
  if (operation != '+' && !is_missing) return std::nullopt;
  if (operation == '?') {
    state_.flow = Flow::kExit;
    exit_ = part.place;
    return Pieces{};
  }
  if (operation == '=') {
    const std::string text = ExpandText(part.operands[0]);
    Assign(part.text, text);
    return Pieces{{text, part.is_quoted, !part.is_quoted}};
  }
  Pieces pieces = PiecesOf(part.operands[0]);
  for (Piece& piece : pieces) piece.splits = !piece.is_quoted;
  if (part.operands[0].empty()) pieces.push_back({"", part.is_quoted});
  return pieces;
}

Fields Shell::Slice(const Part& part, Fields items) {
  const std::string offset = Calculate(ExpandText(part.operands[0]));
  const std::string length = part.operands.size() > 1 ? Calculate(ExpandText(part.operands[1])) : "";
  const std::string text = Join(items, " ");
  const bool is_countable = part.all != 0 ? std::ranges::none_of(items, IsOneUnknown) : !HasUnknown(text);
  if (!is_countable || HasUnknown(offset + length))
    return {unknowns_.Derive(text + offset + length, part.place)};
  if (part.all != 0 && !IsName(part.text)) items.insert(items.begin(), state_.script);
  if (part.all == 0) {
    Spend(4 * text.size());
    const std::vector<std::string_view> characters = Characters(text);
    items.assign(characters.begin(), characters.end());
  }
  const int64_t size = std::ssize(items);
  int64_t first = std::min<int64_t>(std::stoll(offset), size);
  if (first < 0) first = first < -size ? size : first + size;
  const int64_t count = length.empty() ? size : std::clamp<int64_t>(std::stoll(length), -size, size);
  const Fields slice(items.begin() + first,
                     items.begin() + std::clamp(count < 0 ? size + count : first + count, first, size));
  return part.all != 0 ? slice : Fields{Join(slice, "")};
}

std::string Shell::Replace(const Part& part, const std::string& text) {
  const std::string pattern = ExpandPattern(part.operands[0]);
  const std::string replacement = part.operands.size() > 1 ? ExpandText(part.operands[1]) : "";
  if (HasUnknown(text + pattern)) return unknowns_.Derive(text + pattern, part.place);
  if (!state_.ignores_case.is_known()) return unknowns_.Derive(state_.ignores_case.cause, part.place);
  if (pattern.empty() && part.operation == "/#") return replacement + text;
  if (pattern.empty()) return part.operation == "/%" ? text + replacement : text;
  const size_t longest = IsPlain(pattern) ? pattern.size() : text.size();
  std::string result;
  size_t at = 0;
  while (at < text.size() && (at == 0 || part.operation != "/#")) {
    const std::string_view rest = std::string_view(text).substr(at);
    size_t size = part.operation == "/%" ? rest.size() : std::min(longest, rest.size());
    while (size > 0 && !Match(pattern, rest.substr(0, size), state_.ignores_case.value))
      size = part.operation == "/%" ? 0 : size - 1;
    if (size == 0) {
      result += text[at++];
      continue;
    }
    result += replacement;
    SpendOnText(replacement.size());
    at += size;
    if (part.operation != "//") break;
  }
  return result + text.substr(at);
}

std::string Shell::Edit(const Part& part, const std::string& text) {
  const std::string& operation = part.operation;
  if (operation[0] == '/') return Replace(part, text);
  const std::string pattern = ExpandPattern(part.operands[0]);
  if (operation[0] != '#' && operation[0] != '%') {
    if (operation == "@" || operation == "*" || !pattern.empty()) return Output("the expansion");
    return HasUnknown(text) ? unknowns_.Derive(text, part.place) : ChangeCase(text, operation);
  }
  // Taking a plain ending, such as a slash, from a path with a variable leaves a usable path.
  const bool keeps_unknowns = IsPlain(pattern) && !HasUnknown(pattern) && operation[0] == '%' &&
                              (pattern.starts_with('/') || pattern.starts_with('.'));
  if (HasUnknown(text + pattern) && !keeps_unknowns) return unknowns_.Derive(text + pattern, part.place);
  const std::string_view view = text;
  for (size_t step = 0; step <= text.size(); ++step) {
    const size_t size = operation.size() == 2 ? text.size() - step : step;
    if (operation[0] == '#' && Match(pattern, view.substr(0, size))) return text.substr(size);
    if (operation[0] == '%' && Match(pattern, view.substr(text.size() - size)))
      return text.substr(0, text.size() - size);
  }
  return text;
}

Shell::Pieces Shell::ExpandParameter(const Part& part) {
  Fields items = Lookup(part);
  if (part.prefix == '#') {
    const std::string text = Join(items, "");
    Spend(text.size() / 4);
    const bool is_countable = part.all != 0 ? std::ranges::none_of(items, IsOneUnknown) : !HasUnknown(text);
    const size_t count = part.all != 0 ? items.size() : Characters(text).size();
    return {{is_countable ? std::to_string(count) : unknowns_.Derive(text, part.place)}};
  }
  if (IsAmong(part.operation, ":- := :? :+ - = ? +")) {
    if (std::optional<Pieces> pieces = ApplyDefault(part, items)) return std::move(*pieces);
  } else if (part.operation == ":") {
    items = Slice(part, std::move(items));
  } else if (!part.operation.empty()) {
    for (std::string& item : items) item = Edit(part, item);
  }
  const bool is_list = part.all == '@' || (part.all == '*' && !part.is_quoted) ||
                       (part.prefix == '!' && items.size() > 1 && part.all == 0);
  if (!is_list) items = {Join(items, WithoutUnknowns(Separators()).substr(0, 1))};
  Pieces pieces;
  for (std::string& item : items)
    pieces.push_back({std::move(item), part.is_quoted, !part.is_quoted, !pieces.empty()});
  return pieces;
}

}  // namespace mplan::importer
