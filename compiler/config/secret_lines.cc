#include "compiler/config/secret_lines.h"

#include <algorithm>

#include "compiler/config/syntax.h"
#include "compiler/config/text.h"

namespace mplan {
namespace {

// Whether `holds` for any name in the line, with the text before and after it.
bool AnyName(std::string_view line, const auto& holds) {
  for (size_t start = 0; start < line.size();) {
    const std::string_view rest = line.substr(start);
    const size_t size = std::ranges::find_if_not(rest, IsNameCharacter) - rest.begin();
    if (size > 0 && holds(line.substr(0, start), rest.substr(0, size), rest.substr(size))) return true;
    start += size + 1;
  }
  return false;
}

// As a key or a table, in spellings such as `env`, `enviroment` and `extra_env`, but not as a folder.
bool NamesEnvironment(std::string_view line) {
  return AnyName(line, [](std::string_view before, std::string_view name, std::string_view after) {
    const auto is_env = [](std::string_view part) { return Folded(part).starts_with("env"); };
    return !before.ends_with('/') && !after.starts_with('/') && std::ranges::any_of(Split(name, "_"), is_env);
  });
}

// As in "NAME=value", or in --set KEY=NAME=value.
bool HoldsAssignment(std::string_view line) {
  return AnyName(line, [](std::string_view before, std::string_view /*name*/, std::string_view after) {
    return after.starts_with('=') && !before.empty() &&
           std::string_view("\"'=").find(before.back()) != std::string_view::npos;
  });
}

bool IsHeader(std::string_view line) {
  return line.starts_with('[') && line.find_first_of("\"'=") >= line.find(']');
}

}  // namespace

std::vector<std::string> WithoutSecretLines(std::vector<std::string> lines) {
  bool in_table = false;
  bool in_value = false;
  for (std::string& line : lines) {
    const std::string_view text = Trim(line);
    const bool names = !text.starts_with('#') && NamesEnvironment(text);
    const bool is_header = IsHeader(text);
    if (is_header) in_table = names;
    // A list that was never closed ends at the next header.
    if (is_header) in_value = false;
    const bool is_secret = names || in_table || in_value || HoldsAssignment(text);
    if (text.starts_with(']') || text.ends_with(']')) in_value = false;
    if (names && !is_header && !IsSelfContained(text)) in_value = true;
    if (is_secret) line.clear();
  }
  return lines;
}

}  // namespace mplan
