#include "compiler/config/values.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "compiler/config/text.h"
#include "schema/secrets.h"

namespace mplan {
namespace {

using Kind = Node::Kind;

constexpr size_t kMostFaultsInList = 100;

class ValueReader {
 public:
  ValueReader(const Key& key, const Document& document, Diagnostics& diagnostics)
      : key_(key), document_(document), diagnostics_(diagnostics) {}

  std::optional<Value> Read(const Node& node) {
    switch (key_.type) {
      case KeyType::kBool: return Bool(node);
      case KeyType::kInteger: return Integer(node);
      case KeyType::kNumber: return Number(node);
      case KeyType::kText: return key_.choices.empty() ? Text(node) : Choice(node);
      case KeyType::kIntegers: return List(node, &ValueReader::Integer);
      case KeyType::kNumbers: return List(node, &ValueReader::Number);
      case KeyType::kTexts: return List(node, &ValueReader::Text);
    }
    return std::nullopt;
  }

 private:
  std::optional<bool> Bool(const Node& node) {
    const std::string word = Folded(node.text);
    if (word == "true" || word == "yes" || word == "on" || node.text == "1") return true;
    if (word == "false" || word == "no" || word == "off" || node.text == "0") return false;
    return Refuse(node, "wrong-type", "`true` or `false`");
  }

  std::optional<double> Number(const Node& node) {
    const bool whole = key_.type == KeyType::kInteger || key_.type == KeyType::kIntegers;
    const std::optional<double> number = ParseNumber(node.text);
    if (!number) {
      std::vector<std::string> hints;
      if (node.kind == Kind::kString && std::ranges::any_of(node.text, IsDigit)) {
        hints.emplace_back("write a number as 10000, 10_000, 1e4 or 0.5, without units or arithmetic");
      }
      return Refuse(node, "wrong-type", whole ? "a whole number" : "a number", hints);
    }
    if (key_.range.Contains(*number)) return *number + 0.0;  // Turns -0 into 0.
    return Refuse(node, "out-of-range", (key_.range.low_excluded ? "" : "from ") + key_.range.Describe());
  }

  std::optional<int64_t> Integer(const Node& node) {
    const std::optional<double> number = Number(node);
    if (!number) return std::nullopt;
    if (node.kind == Kind::kInteger) return std::stoll(node.text);
    if (*number == std::floor(*number)) return static_cast<int64_t>(*number);
    return Refuse(node, "wrong-type", "a whole number",
                  {fmt::format("the nearest are {} and {}", std::floor(*number), std::ceil(*number))});
  }

  std::optional<std::string> Text(const Node& node) {
    // Accounts and time limits are often all digits.
    if (node.kind != Kind::kString && node.kind != Kind::kInteger) {
      return Refuse(node, "wrong-type", "text in quotes");
    }
    if (node.text.find(kReplacementCharacter) != std::string::npos) {
      return Refuse(node, "bad-text", "UTF-8 text", {"save the file as UTF-8"});
    }
    if (std::ranges::any_of(node.text, IsControl)) {
      return Refuse(node, "bad-text", "free of tabs, line breaks and other control characters",
                    {"a backslash in double quotes starts an escape; in single quotes it does not"});
    }
    if (key_.type == KeyType::kTexts && Trim(node.text).empty()) return Refuse(node, "bad-text", "a name");
    if (key_.form.matches != nullptr && !key_.form.matches(node.text)) {
      // What comes before an @ may be a password.
      Node shown = node;
      if (const size_t at = node.text.rfind('@'); at != std::string::npos)
        shown.text = "..." + node.text.substr(at);
      return Refuse(shown, "bad-text", key_.form.description);
    }
    if (key_.secret && IsMasked(node.text)) {
      return Refuse(node, "bad-text", "a real value, not the mask that a report shows",
                    {fmt::format("write the value of `{}` in place of `***`", VariableName(node.text))});
    }
    return node.text;
  }

  std::optional<std::string> Choice(const Node& node) {
    const std::string word = Folded(node.text);
    for (const std::vector<std::string>& spellings : key_.choices) {
      if (std::ranges::find(spellings, word, Folded) != spellings.end()) return spellings.front();
    }
    const std::vector<std::string> names = key_.ChoiceNames();
    std::vector<std::string> hints;
    if (const auto nearest = Nearest(word, names))
      hints.push_back(fmt::format("did you mean \"{}\"?", *nearest));
    return Refuse(node, "unknown-value", Alternatives(names, "\""), hints);
  }

  // A lone item is a list of one, and a string of numbers, such as "949,50,1", a list of them.
  std::vector<Node> Items(const Node& node) const {
    if (node.kind == Kind::kList) return node.children;
    if (node.kind != Kind::kString || key_.type == KeyType::kTexts) return {node};
    std::vector<Node> items;
    const bool has_commas = node.text.find_first_of(",/") != std::string::npos;
    const std::vector<std::string> words = Words(node.text, has_commas ? ",/" : " ");
    if (has_commas && words.size() != Split(node.text, ",/").size()) return {node};
    items.reserve(words.size());
    for (const std::string& word : words)
      items.push_back({.kind = Kind::kString, .text = word, .position = node.position});
    return items;
  }

  template <typename T>
  std::optional<Value> List(const Node& node, std::optional<T> (ValueReader::*read)(const Node&)) {
    if (node.kind == Kind::kTable) return Refuse(node, "wrong-type", "a list", {key_.help});
    subject_ = fmt::format("each item of `{}`", key_.name);
    const std::vector<Node> items = Items(node);
    std::vector<T> values;
    for (size_t i = 0; i < items.size() && i - values.size() < kMostFaultsInList; ++i) {
      if (key_.secret) subject_ = fmt::format("item {} of `{}`", i + 1, key_.name);
      if (std::optional<T> value = (this->*read)(items[i])) values.push_back(std::move(*value));
    }
    if (values.size() < items.size()) return std::nullopt;
    return values;
  }

  std::nullopt_t Refuse(const Node& node, const char* code, const std::string& expected,
                        std::vector<std::string> hints = {}) {
    diagnostics_.push_back({.location = document_.At(node.position),
                            .code = code,
                            .message = fmt::format("{} must be {}{}", subject_, expected,
                                                   key_.secret ? "" : ", not " + Describe(node)),
                            .hints = std::move(hints)});
    return std::nullopt;
  }

  const Key& key_;
  const Document& document_;
  Diagnostics& diagnostics_;
  std::string subject_ = fmt::format("`{}`", key_.name);
};

}  // namespace

std::optional<Value> ReadValue(const Key& key, const Node& node, const Document& document,
                               Diagnostics& diagnostics) {
  if (node.kind == Kind::kFaulty) return std::nullopt;
  return ValueReader(key, document, diagnostics).Read(node);
}

std::string Describe(const Node& node) {
  if (node.kind == Kind::kList) return "a list";
  if (node.kind == Kind::kTable) return "a table";
  return node.kind == Kind::kString ? '"' + Printable(node.text) + '"' : node.text;
}

}  // namespace mplan
