#include "compiler/config/key.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "compiler/config/text.h"

namespace mplan {
namespace {

std::string Format(bool value) { return value ? "true" : "false"; }
std::string Format(int64_t value) { return std::to_string(value); }
std::string Format(double value) { return fmt::format("{}", value); }
std::string Format(const std::string& value) { return '"' + value + '"'; }

template <typename T>
std::string Format(const std::vector<T>& values) {
  std::string text;
  for (const T& value : values) text += (text.empty() ? "" : ", ") + Format(value);
  return '[' + text + ']';
}

std::string FormatLimit(double limit) {
  const double exponent = std::round(std::log10(limit));
  return limit >= 1e6 && limit == std::pow(10.0, exponent) ? fmt::format("1e{}", exponent) : Format(limit);
}

}  // namespace

KeyList operator+(KeyList first, const KeyList& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool Range::Contains(double number) const {
  return (low_excluded ? number > low : number >= low) && (high_excluded ? number < high : number <= high);
}

std::string Range::Describe() const {
  if (low_excluded) return fmt::format("above {}, up to {}", FormatLimit(low), FormatLimit(high));
  return fmt::format("{} to {}{}", FormatLimit(low), high_excluded ? "below " : "", FormatLimit(high));
}

Key& Key::Changes(Effect changed) {
  effect = changed;
  return *this;
}

Key& Key::Secret() {
  secret = true;
  return *this;
}

Key& Key::Required() {
  required = true;
  return *this;
}

Key& Key::Default(const Value& value) {
  return DefaultFrom({}, '`' + FormatValue(value) + '`', [value] { return value; });
}

Key& Key::DefaultFrom(KeyList sources, std::string_view description, std::function<Value()> derive) {
  default_sources = std::move(sources);
  default_value = std::move(derive);
  return IfUnset(description);
}

Key& Key::IfUnset(std::string_view description) {
  default_description = description;
  return *this;
}

Key& Key::Between(double low, double high) {
  range = {.low = low, .high = high};
  return *this;
}

Key& Key::Positive(double high) {
  range = {.high = high, .low_excluded = true};
  return *this;
}

Key& Key::BelowOne() {
  range = {.high = 1, .high_excluded = true};
  return *this;
}

Key& Key::Matching(bool (*matches)(std::string_view), std::string_view description) {
  form = {matches, std::string(description)};
  return *this;
}

Key& Key::OneOf(std::string_view spellings) {
  for (const std::string& choice : Words(spellings)) choices.push_back(Words(choice, "|"));
  return *this;
}

Key& Key::InGroup(std::string_view group_name, bool combines) {
  group = group_name;
  combinable = combines;
  return *this;
}

Key& Key::SpeaksForGroup() {
  speaks_for_group = true;
  return *this;
}

Key& Key::Needs(const Condition& needed, std::optional<Value> otherwise) {
  condition = needed;
  value_otherwise = std::move(otherwise);
  return *this;
}

Key& Key::KnownAs(std::string_view names) {
  foreign_names = Words(names);
  return *this;
}

bool Key::Excludes(const Key& other) const {
  return !group.empty() && group == other.group && name != other.name && !(combinable && other.combinable);
}

std::vector<std::string> Key::ChoiceNames() const {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const std::vector<std::string>& spellings : choices) names.push_back(spellings.front());
  return names;
}

size_t Key::ChoiceIndex(const std::string& choice) const {
  const std::vector<std::string> names = ChoiceNames();
  return std::ranges::find(names, choice) - names.begin();
}

std::string_view TableOf(std::string_view dotted) {
  const size_t dot = dotted.rfind('.');
  return dotted.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view LeafOf(std::string_view dotted) { return dotted.substr(dotted.rfind('.') + 1); }

std::string FormatValue(const Value& value) {
  return std::visit([](const auto& held) { return Format(held); }, value);
}

}  // namespace mplan
