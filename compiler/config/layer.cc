#include "compiler/config/layer.h"

#include <fmt/core.h>

#include <utility>

#include "compiler/config/limits.h"
#include "compiler/config/secret_lines.h"
#include "compiler/config/suggest.h"
#include "compiler/config/text.h"
#include "compiler/config/values.h"

namespace mplan {
namespace {

using Kind = Node::Kind;

class LayerReader {
 public:
  LayerReader(const KeyTable& table, const Document& document, Diagnostics& diagnostics)
      : table_(table), document_(document), diagnostics_(diagnostics) {}

  Layer Read(const std::string& root) {
    ReadTable(root, document_.root);
    return std::move(layer_);
  }

 private:
  void ReadTable(const std::string& name, const Node& node) {
    for (const Node& child : node.children)
      ReadEntry(name.empty() ? child.key : name + '.' + child.key, child);
  }

  void ReadEntry(const std::string& name, const Node& node) {
    const Location location = document_.At(node.key_position);
    if (const Key* key = table_.Find(name)) {
      ReadKey(*key, node);
    } else if (table_.IsTable(name) && node.kind == Kind::kTable) {
      layer_.tables.emplace(name, location);
      ReadTable(name, node);
    } else if (table_.IsTable(name)) {
      RefuseAsTable(name, node);
    } else if (node.kind == Kind::kTable) {
      const UnknownTable unknown = ExplainUnknownTable(table_, name, location);
      diagnostics_.push_back(unknown.diagnostic);
      unknown.meant ? ReadTable(*unknown.meant, node) : DoubtContents(node);
    } else {
      const UnknownKey unknown = ExplainUnknownKey(table_, name, location);
      diagnostics_.push_back(unknown.diagnostic);
      Doubt(unknown.meant, location);
    }
  }

  void ReadKey(const Key& key, const Node& node) {
    Setting setting{ReadValue(key, node, document_, diagnostics_), document_.At(node.position)};
    for (const std::string& rival : table_.Rivals(key)) {
      const auto other = layer_.settings.find(rival);
      if (other == layer_.settings.end() || !other->second.value) continue;
      diagnostics_.push_back(
          {.location = document_.At(node.key_position),
           .code = "conflicting-keys",
           .message = fmt::format("`{}` and `{}` both set the {}", key.name, rival, key.group),
           .notes = {fmt::format("`{}` is set at {}", rival, FormatPlace(other->second.location))},
           .hints = {"keep one of them"}});
      setting.value = other->second.value = std::nullopt;
      break;
    }
    layer_.settings[key.name] = setting;
  }

  void RefuseAsTable(const std::string& name, const Node& node) {
    KeyList members;
    for (const Key& key : table_.keys()) {
      if (key.name.starts_with(name + '.')) members.push_back(key.name);
    }
    Doubt(members, document_.At(node.position));
    if (node.kind == Kind::kFaulty) return;
    std::string hint = fmt::format("write `[{}]` on a line of its own, and its keys below", name);
    if (name == "model") hint += "; to start from a preset, use `extends`";
    if (name == "cluster") hint += "; to name a profile, use `cluster.profile`";
    if (members.size() <= 5) hint = "set " + Alternatives(members, "`");
    diagnostics_.push_back({.location = document_.At(node.position),
                            .code = "wrong-type",
                            .message = fmt::format("`{}` must be a table, not {}", name, Describe(node)),
                            .hints = {hint}});
  }

  // The user tried to set these keys, so nothing more is said about them.
  void Doubt(const KeyList& keys, const Location& location) {
    for (const std::string& key : keys) layer_.settings.try_emplace(key, Setting{.location = location});
  }

  void DoubtContents(const Node& node) {
    for (const Node& child : node.children) {
      const Location location = document_.At(child.key_position);
      Doubt(ExplainUnknownKey(table_, child.key, location).meant, location);
    }
  }

  const KeyTable& table_;
  const Document& document_;
  Diagnostics& diagnostics_;
  Layer layer_;
};

// The shell has usually taken the quotes, so what is not TOML is text, or a list of texts.
Node ParseOverrideValue(const Key* key, std::string_view text, Position position) {
  const auto bare = [position](std::string_view word) {
    return Node{.kind = Kind::kString, .text = std::string(word), .position = position};
  };
  const bool wants_text = key != nullptr && (key->type == KeyType::kText || key->type == KeyType::kTexts);
  const bool unquoted = text.find_first_of("\"'") == std::string_view::npos;
  if (!(wants_text && unquoted)) {
    if (std::optional<Node> node = ParseValue(text, position)) return *node;
  }
  if (key == nullptr || key->type < KeyType::kIntegers) return bare(text);

  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  if (!wants_text) return bare(text);
  Node list{.kind = Kind::kList, .position = position};
  for (const std::string& word : Words(text, ",")) list.children.push_back(bare(word));
  return list;
}

}  // namespace

Layer ReadLayer(const KeyTable& table, const Document& document, const std::string& root,
                Diagnostics& diagnostics) {
  return LayerReader(table, document, diagnostics).Read(root);
}

Layer ReadOverride(const KeyTable& table, const std::string& assignment, Diagnostics& diagnostics) {
  const std::string text = ToValidUtf8(assignment);
  const std::string_view line = text;
  Document document{.name = "--set", .lines = WithoutSecretLines({text}), .numbered = false};
  const size_t equals = line.find('=');
  const std::string_view name = Trim(line.substr(0, equals));
  const std::vector<std::string> path = Words(name, ".");
  if (equals == std::string_view::npos || path.empty() || std::ssize(path) > kDeepestToml) {
    diagnostics.push_back({.location = document.At({}),
                           .code = "bad-override",
                           .message = "expected KEY=VALUE",
                           .hints = {"for example: --set train.steps=100"}});
    return {};
  }

  const Position position{1, static_cast<int>(Characters(line.substr(0, equals)).size()) + 2};
  Node* node = &document.root;
  for (const std::string& part : path) node = &node->children.emplace_back(Node{.key = part});
  *node = ParseOverrideValue(table.Find(name), Trim(line.substr(equals + 1)), position);
  node->key = path.back();
  node->key_position = {};
  return ReadLayer(table, document, "", diagnostics);
}

void Overlay(const KeyTable& table, const Layer& upper, Layer& lower) {
  for (const auto& [name, setting] : upper.settings) {
    for (const std::string& rival : table.Rivals(*table.Find(name))) lower.settings.erase(rival);
  }
  for (const auto& [name, setting] : upper.settings) lower.settings[name] = setting;
  for (const auto& [name, location] : upper.tables) lower.tables[name] = location;
}

}  // namespace mplan
