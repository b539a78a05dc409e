#include "compiler/config/parameter_rules.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <ranges>
#include <set>

#include "compiler/config/text.h"

namespace mplan {
namespace {

constexpr double kLargestNumber = 1000;
constexpr int kLargestIndex = 9999;

std::optional<double> NumberOf(std::string_view rule) {
  const size_t equals = rule.find('=');
  return equals != std::string_view::npos ? ParseNumber(Trim(rule.substr(equals + 1))) : std::nullopt;
}

std::optional<int> IndexIn(std::string_view text) {
  text = Trim(text);
  int index = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), index);
  const bool is_plain = error == std::errc() && end == text.end() && (text.size() == 1 || text[0] != '0');
  return is_plain && index <= kLargestIndex ? std::optional(index) : std::nullopt;
}

// "@(2|10|11)" of "2,10-11". Nothing unless it is such a list.
std::optional<std::string> AsAlternatives(std::string_view list) {
  std::set<int> indices;
  for (const std::string_view item : Split(list, ",")) {
    const size_t dash = item.find('-');
    const std::optional<int> first = IndexIn(item.substr(0, dash));
    const std::optional<int> last = IndexIn(item.substr(dash + 1));
    if (!first || !last || *last < *first) return std::nullopt;
    for (int index = *first; index <= *last; ++index) indices.insert(index);
  }
  return fmt::format("@({})", fmt::join(indices, "|"));
}

// To the shell, "[10-15]" is the digits 0, 1 and 5. Here a bracket with digits lists numbers, or is refused.
std::optional<std::string> ForFnmatch(std::string pattern) {
  for (size_t open = 0; (open = pattern.find('[', open)) != std::string::npos; ++open) {
    const size_t close = pattern.find(']', open);
    const std::string inside = pattern.substr(open + 1, close - open - 1);
    if (close == std::string::npos || std::ranges::none_of(inside, IsDigit)) continue;
    const std::optional<std::string> numbers = AsAlternatives(inside);
    if (!numbers) return std::nullopt;
    pattern.replace(open, close + 1 - open, *numbers);
  }
  return pattern;
}

}  // namespace

bool IsPattern(std::string_view text) {
  return text.find('=') == std::string_view::npos && ForFnmatch(std::string(text));
}

bool IsParameterRule(std::string_view text) {
  const std::optional<double> number = NumberOf(text);
  return !PatternOf(text).empty() && IsPattern(PatternOf(text)) && number && *number >= 0 &&
         *number <= kLargestNumber;
}

std::string PatternOf(std::string_view text) { return std::string(Trim(text.substr(0, text.find('=')))); }

bool Matches(std::string_view text, const std::string& parameter) {
  return fnmatch(ForFnmatch(PatternOf(text)).value_or("").c_str(), parameter.c_str(), FNM_EXTMATCH) == 0;
}

bool AnyMatches(const std::vector<std::string>& patterns, const std::string& parameter) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return Matches(pattern, parameter); });
}

std::optional<double> NumberFor(const std::vector<std::string>& rules, const std::string& parameter) {
  for (const std::string& rule : std::views::reverse(rules)) {
    if (Matches(rule, parameter)) return NumberOf(rule);
  }
  return std::nullopt;
}

}  // namespace mplan
