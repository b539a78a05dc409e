#include "compiler/config/json_schema.h"

#include <nlohmann/json.hpp>

#include "compiler/config/keys.h"
#include "compiler/config/presets.h"
#include "compiler/config/text.h"

namespace mplan {
namespace {

using Json = nlohmann::ordered_json;

Json Table() { return {{"type", "object"}, {"additionalProperties", false}, {"properties", Json::object()}}; }

Json Names(std::span<const Preset> presets) {
  Json names = Json::array();
  for (const Preset& preset : presets) names.push_back(preset.name);
  return names;
}

// The key's value, or each item of its list.
Json Item(const Key& key) {
  if (key.type == KeyType::kBool) return {{"type", "boolean"}};
  if (!key.choices.empty()) return {{"enum", key.ChoiceNames()}};
  // Accounts and time limits are often all digits.
  if (key.type == KeyType::kText || key.type == KeyType::kTexts)
    return {{"type", Json::array({"string", "integer"})}};
  const bool whole = key.type == KeyType::kInteger || key.type == KeyType::kIntegers;
  return {{"type", whole ? "integer" : "number"},
          {key.range.low_excluded ? "exclusiveMinimum" : "minimum", key.range.low},
          {key.range.high_excluded ? "exclusiveMaximum" : "maximum", key.range.high}};
}

Json Property(const Key& key) {
  Json property = key.type >= KeyType::kIntegers ? Json{{"type", "array"}, {"items", Item(key)}} : Item(key);
  std::string description = key.help;
  if (key.condition) description += " Needs " + key.condition->description + ".";
  if (!key.default_description.empty()) description += " Default: " + key.default_description + ".";
  property["description"] = description;
  if (key.default_value && key.default_sources.empty())
    std::visit([&property](const auto& value) { property["default"] = value; }, key.default_value());
  if (key.name == "cluster.profile") property["examples"] = Names(ClusterProfiles());
  return property;
}

}  // namespace

// No key is required, since any may come from the config that a file extends.
std::string JsonSchema() {
  Json schema = {{"$schema", "http://json-schema.org/draft-07/schema#"}, {"title", "An mplan config"}};
  schema.update(Table());
  schema["properties"]["extends"] = {{"type", "string"},
                                     {"description", "A preset's name, or a path relative to this file."},
                                     {"examples", Names(ModelPresets())}};
  const KeyTable table;
  for (const Key& key : table.keys()) {
    Json* parent = &schema;
    for (const std::string& name : Words(TableOf(key.name), ".")) {
      parent = &(*parent)["properties"][name];
      if (parent->is_null()) *parent = Table();
    }
    (*parent)["properties"][std::string(LeafOf(key.name))] = Property(key);
  }
  Json phase = Table();
  phase["properties"]["name"] = {{"type", "string"}, {"description", "What logs and checkpoints call it."}};
  for (const char* name : {"model", "parallel", "train", "optimizer", "data", "checkpoint", "log"})
    phase["properties"][name] = {{"$ref", std::string("#/properties/") + name}};
  schema["properties"]["phase"] = {
      {"type", "array"},
      {"description", "The phases after the first. Each changes the one before."},
      {"items", phase}};
  return schema.dump(2) + "\n";
}

}  // namespace mplan
