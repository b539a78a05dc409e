// The verdict on each flag of Megatron-LM and its forks. Parsing, translation and the manual all read it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace mplan::importer {

struct FlagRow {
  enum class Verdict : uint8_t {
    kCopied,   // The flag's value goes to `key`; a switch sets it to `value`.
    kDerived,  // translate_*.cc work out `key`.
    kHarmless,
    kUnsupported,
  };

  Verdict verdict{};
  // Separated by spaces and without dashes in front. `name=` takes a value and `name*` several.
  // In `name=a|b` and `name*a|b`, a and b change nothing. `name?` is a switch that takes `=false` too.
  std::string_view flags;
  std::string_view key;
  std::string_view value;
  std::string_view fallback;  // Megatron's default for `key`, if it is to be written out.
  std::string_view remark;
  bool is_for_experts = false;  // It does nothing in a dense model.
};

struct Flag {
  enum class Arity : uint8_t { kNone, kOne, kMany };

  std::string name;
  Arity arity{};
  bool takes_truth = false;
  std::vector<std::string> neutral_values;
  const FlagRow* row = nullptr;
};

// In the table's order.
const std::vector<Flag>& KnownFlags();

// What may stand between a flag and its value in one word.
inline constexpr std::string_view kFlagEnds = "= \t\n";

// Without dashes in front, in lower case and with hyphens for underscores.
std::string FlagName(std::string_view spelling);

const Flag* FindFlag(std::string_view spelling);

// The tables of docs/migration.md.
std::string FlagReference();

}  // namespace mplan::importer
