#include "runtime/data/mdata/tokenizers/regex_dialect.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "runtime/data/mdata/tokenizers/unicode.h"
#include "runtime/data/mdata/tokenizers/unicode_versions.h"
#include "support/error.h"

namespace mplan {
namespace {

// Spelt out, because PCRE2's \s also takes U+180E.
constexpr std::string_view kSpace =
    R"(\t-\r \x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000})";
constexpr std::string_view kNotSpace =
    R"(\x{0}-\x{8}\x{E}-\x{1F}!-\x{84}\x{86}-\x{9F}\x{A1}-\x{167F}\x{1681}-\x{1FFF}\x{200B}-\x{2027})"
    R"(\x{202A}-\x{202E}\x{2030}-\x{205E}\x{2060}-\x{2FFF}\x{3001}-\x{10FFFF})";

// The general categories that only gained members between Unicode 14 and 16.
constexpr auto kCategories = std::to_array<std::string_view>(
    {"L", "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "Nd", "Nl", "No", "P", "S", "Z"});

std::string CategoryMembers(std::string_view category) {
  return fmt::format(R"(\p{{{}}}{})", category, CategoryAdditions(category));
}

class Translator {
 public:
  explicit Translator(std::string_view pattern) : pattern_(pattern), rest_(pattern) {}

  std::string Translate() {
    std::string result;
    while (!rest_.empty()) {
      switch (rest_.front()) {
        case '\\': result += Escape(/*in_class=*/false); break;
        case '[': result += Class(); break;
        case '(': result += GroupStart(); break;
        case '{': result += Interval(); break;
        default: result += Take(1);
      }
    }
    return result;
  }

 private:
  [[noreturn]] void Refuse(std::string_view construct) const {
    throw Error("`{}` in the regular expression `{}` is not supported", construct, pattern_);
  }

  std::string_view Take(size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view TakeThrough(char last) {
    if (rest_.find(last) == std::string_view::npos) Refuse(rest_);
    return Take(rest_.find(last) + 1);
  }

  std::string Escape(bool in_class) {
    const auto set = [in_class](std::string_view members) {
      return in_class ? std::string(members) : fmt::format("[{}]", members);
    };
    if (rest_.starts_with(R"(\p{)") || rest_.starts_with(R"(\P{)")) {
      const std::string_view property = TakeThrough('}');
      const std::string_view category = property.substr(3, property.size() - 4);
      const bool negated = property[1] == 'P';
      const bool is_han = category == "Han";
      if ((!is_han && std::ranges::count(kCategories, category) == 0) || (negated && in_class))
        Refuse(property);
      return set((negated ? "^" : "") + (is_han ? std::string(kHan) : CategoryMembers(category)));
    }
    if (rest_.starts_with(R"(\x{)")) return std::string(TakeThrough('}'));
    const std::string_view escape = Take(2);
    if (escape == R"(\u)") return fmt::format(R"(\x{{{}}})", Take(4));
    if (escape == R"(\s)") return set(kSpace);
    if (escape == R"(\S)") return in_class ? std::string(kNotSpace) : fmt::format("[^{}]", kSpace);
    if (escape == R"(\d)") return set(CategoryMembers("Nd"));
    if (!in_class && (escape == R"(\A)" || escape == R"(\z)")) return std::string(escape);
    const auto escaped = static_cast<unsigned char>(escape.back());
    if (std::isalnum(escaped) != 0 &&
        std::string_view("fnrt").find(escape.back()) == std::string_view::npos) {
      Refuse(escape);
    }
    return std::string(escape);
  }

  std::string Class() {
    std::string result(Take(rest_.starts_with("[^") ? 2 : 1));
    if (rest_.starts_with(']')) Refuse("[]");
    while (!rest_.starts_with(']')) {
      if (rest_.empty() || rest_.starts_with('[')) Refuse("[");
      if (rest_.starts_with("&&")) return Intersection(result);
      const std::string member = rest_.starts_with('\\') ? Escape(/*in_class=*/true) : std::string(Take(1));
      // Once a set is spelt out, a hyphen beside it would make a range.
      const bool is_set = member.size() > std::string_view(R"(\x{10FFFF})").size();
      if (is_set && rest_.starts_with('-')) {
        result += member + "\\";
        result += Take(1);
      } else {
        result += member;
      }
    }
    return result += Take(1);
  }

  // Only [members&&[class]], as Kimi has it. PCRE2 has no such operator, so a look-ahead stands in.
  std::string Intersection(const std::string& opened) {
    if (!rest_.starts_with("&&[") || opened == "[" || opened.starts_with("[^") || in_intersection_)
      Refuse("&&");
    Take(2);
    in_intersection_ = true;
    const std::string other = Class();
    in_intersection_ = false;
    if (Take(1) != "]") Refuse("&&");
    return fmt::format("(?:(?={}){}])", other, opened);
  }

  std::string_view GroupStart() {
    if (rest_.starts_with("(?i:")) return CaselessGroup();
    for (const std::string_view start : {"(?:", "(?=", "(?!", "(?>", "(?<=", "(?<!"}) {
      if (rest_.starts_with(start)) return Take(start.size());
    }
    if (rest_.starts_with("(?") || rest_.starts_with("(*")) Refuse(rest_.substr(0, 3));
    return Take(1);
  }

  // Only lists of ASCII words, such as (?i:'s|'ll), and none that Oniguruma would match to ß or a ligature.
  std::string_view CaselessGroup() {
    const std::string_view group = TakeThrough(')');
    std::string words(group.substr(4, group.size() - 5));
    std::ranges::transform(words, words.begin(), [](unsigned char c) { return std::tolower(c); });
    if (words.find_first_not_of("abcdefghijklmnopqrstuvwxyz'|[]") != std::string::npos) Refuse(group);
    for (const std::string_view pair : {"ss", "st", "ff", "fi", "fl", "[["}) {
      if (words.find(pair) != std::string::npos) Refuse(group);
    }
    return group;
  }

  // The engines disagree on {,n}, {n}? and {n,m}+.
  std::string_view Interval() {
    const std::string_view interval = TakeThrough('}');
    if (interval.starts_with("{,") || interval.find_first_not_of("{0123456789,}") != std::string_view::npos) {
      Refuse(interval);
    }
    if (rest_.starts_with('+') || rest_.starts_with('?'))
      Refuse(fmt::format("{}{}", interval, rest_.front()));
    return interval;
  }

  std::string_view pattern_;
  std::string_view rest_;
  bool in_intersection_ = false;
};

}  // namespace

std::string TranslateRegex(std::string_view pattern) { return Translator(pattern).Translate(); }

std::string LiteralRegex(std::string_view text) {
  std::string pattern;
  while (!text.empty()) pattern += fmt::format(R"(\x{{{:X}}})", TakeCodePoint(text));
  return pattern;
}

std::string DigitRegex() { return fmt::format("[{}{}]", CategoryMembers("N"), kUnicode17Numbers); }

}  // namespace mplan
