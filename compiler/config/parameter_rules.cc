#include "compiler/config/parameter_rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <ranges>

#include "compiler/config/text.h"

namespace mplan {
namespace {

constexpr double kLargestNumber = 1000;

std::optional<double> NumberOf(std::string_view rule) {
  const size_t equals = rule.find('=');
  return equals != std::string_view::npos ? ParseNumber(Trim(rule.substr(equals + 1))) : std::nullopt;
}

}  // namespace

bool IsParameterRule(std::string_view text) {
  const std::optional<double> number = NumberOf(text);
  return !PatternOf(text).empty() && number && *number >= 0 && *number <= kLargestNumber;
}

std::string PatternOf(std::string_view text) { return std::string(Trim(text.substr(0, text.find('=')))); }

bool Matches(std::string_view text, const std::string& parameter) {
  return fnmatch(PatternOf(text).c_str(), parameter.c_str(), 0) == 0;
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
