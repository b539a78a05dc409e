// How a config names parameters: by patterns such as "layers.[0-11].*", alone or with a number.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mplan {

bool IsPattern(std::string_view text);
// Whether it is "PATTERN=NUMBER".
bool IsParameterRule(std::string_view text);

// Of a rule, or of a pattern alone.
std::string PatternOf(std::string_view text);

bool Matches(std::string_view text, const std::string& parameter);
bool AnyMatches(const std::vector<std::string>& patterns, const std::string& parameter);

// That of the last rule that matches.
std::optional<double> NumberFor(const std::vector<std::string>& rules, const std::string& parameter);

}  // namespace mplan
