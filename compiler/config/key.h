// What is declared about a config key. keys.h leads to the declarations.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace mplan {

using Value = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                           std::vector<std::string>>;

// In the order of Value's alternatives.
enum class KeyType : uint8_t { kBool, kInteger, kNumber, kText, kIntegers, kNumbers, kTexts };

// What another value does to a run. Numbered as pb::ConfigKey::Effect, which describes each.
enum class Effect : uint8_t { kNone, kTraining, kAdaptable, kModel };

using KeyList = std::vector<std::string>;

KeyList operator+(KeyList first, const KeyList& second);

// Of a number, or of each number in a list.
struct Range {
  double low = 0;
  double high = 0;
  bool low_excluded = false;
  bool high_excluded = false;

  bool Contains(double number) const;
  std::string Describe() const;  // "1 to 64", "above 0, up to 1"
};

// Of a text, or of each text in a list.
struct TextForm {
  bool (*matches)(std::string_view text) = nullptr;
  std::string description;
};

// What a key needs in order to have an effect.
struct Condition {
  std::string description;
  KeyList keys;  // Those that `holds` reads.
  std::function<bool()> holds;
};

struct Key {
  std::string name;  // Dotted.
  std::string help;
  KeyType type{};
  std::function<Value()> read;  // From and to its field of the spec.
  std::function<void(const Value&)> write;

  Effect effect = Effect::kModel;
  bool secret = false;  // Each text is NAME=value, and only the plan and its job script hold the values.

  bool required = false;
  std::function<Value()> default_value;  // Empty if the key may stay unset.
  std::string default_description;
  KeyList default_sources;

  Range range;
  TextForm form;
  std::vector<std::vector<std::string>> choices;  // Each one's name, then its other spellings.

  std::string group;  // Keys of one group exclude each other, unless both are `combinable`.
  bool combinable = false;
  bool speaks_for_group = false;  // The resolved config shows it, whichever of its group was written.
  std::optional<Condition> condition;
  std::optional<Value> value_otherwise;    // What it resolves to where the condition fails.
  std::vector<std::string> foreign_names;  // In Megatron-LM, Hugging Face and elsewhere.

  Key& Changes(Effect changed);
  Key& Secret();
  Key& Required();
  Key& Default(const Value& value);
  Key& DefaultFrom(KeyList sources, std::string_view description, std::function<Value()> derive);
  Key& IfUnset(std::string_view description);
  Key& Between(double low, double high);
  Key& Positive(double high);
  Key& BelowOne();
  Key& Matching(bool (*matches)(std::string_view), std::string_view description);
  // Choices are separated by spaces, and a choice's spellings by "|". An enum's are in its order.
  Key& OneOf(std::string_view spellings);
  Key& InGroup(std::string_view group_name, bool combines = false);
  Key& SpeaksForGroup();
  Key& Needs(const Condition& needed, std::optional<Value> otherwise = std::nullopt);
  Key& KnownAs(std::string_view names);

  bool Excludes(const Key& other) const;
  std::vector<std::string> ChoiceNames() const;
  size_t ChoiceIndex(const std::string& choice) const;
};

// Of "a.b.c", these are "a.b" and "c".
std::string_view TableOf(std::string_view dotted);
std::string_view LeafOf(std::string_view dotted);

// As it is written in TOML.
std::string FormatValue(const Value& value);

}  // namespace mplan
