#include "compiler/config/config_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "compiler/config/presets.h"
#include "compiler/config/text.h"
#include "schema/secrets.h"

namespace mplan {
namespace {

// A profile's keys are all resolved, so a path to its file would only tie the result to a folder.
bool NamesProfileFile(const Key& key) {
  return key.name == "cluster.profile" &&
         std::ranges::count(ClusterProfiles(), std::get<std::string>(key.read()), &Preset::name) == 0;
}

bool IsIdle(const Key& key) { return key.condition && !key.condition->holds(); }

// Stored weights are described by the model's keys, so one without effect must not be among them.
bool IsIdleInModel(const Key& key) { return key.name.starts_with("model.") && IsIdle(key); }

Value Shown(const Key& key) {
  Value value = key.read();
  if (!key.secret) return value;
  for (std::string& assignment : std::get<std::vector<std::string>>(value)) assignment = Masked(assignment);
  return value;
}

}  // namespace

std::string ConfigJson(const KeyTable& table, const Review& review) {
  nlohmann::json config;
  for (const Key& key : table.keys()) {
    const std::vector<std::string> path = Words(key.name, ".");
    config.emplace(path.front(), nlohmann::json::object());
    if (!review.IsResolved(key) || NamesProfileFile(key) || IsIdleInModel(key)) continue;
    nlohmann::json* entry = &config;
    for (const std::string& part : path) entry = &(*entry)[part];
    std::visit([entry](const auto& value) { *entry = value; }, Shown(key));
  }
  return config.dump();
}

void ListKeys(const KeyTable& table, pb::Plan& plan) {
  static_assert(static_cast<int>(Effect::kModel) == pb::ConfigKey::Effect_MAX);
  static const KeyTable kUnset;
  for (size_t place = 0; place < table.keys().size(); ++place) {
    const Key& key = table.keys()[place];
    Value implied = key.default_value ? key.default_value() : kUnset.keys()[place].read();
    // A checkpoint from before the key has not changed just because the key is idle.
    if (key.effect == Effect::kNone && IsIdle(key)) implied = key.value_otherwise.value_or(implied);
    pb::ConfigKey& listed = *plan.add_keys();
    listed.set_name(key.name);
    listed.set_effect(IsIdle(key) ? pb::ConfigKey::NONE : static_cast<pb::ConfigKey::Effect>(key.effect));
    // What a layout's keys default to may rest on a key that the resolved config leaves out.
    if (key.effect == Effect::kNone && !key.default_sources.empty()) continue;
    listed.set_default_json(
        std::visit([](const auto& value) { return nlohmann::json(value).dump(); }, implied));
  }
}

}  // namespace mplan
