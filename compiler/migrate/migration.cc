#include "compiler/migrate/migration.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "compiler/compile.h"
#include "compiler/config/text.h"
#include "compiler/intent.h"
#include "compiler/migrate/format_1.pb.h"
#include "compiler/too_large.h"
#include "schema/secrets.h"
#include "support/error.h"
#include "support/json_nesting.h"

namespace mplan {
namespace {

using nlohmann::json;
using Settings = std::map<std::string, json>;  // By dotted key.

constexpr const char* kEnvironment = "job.environment";

// Returns whether the table is shaped as a resolved config's. That has no `extends`, which would open a file.
bool Flatten(const json& table, const std::string& prefix, Settings& settings) {
  if (!table.is_object()) return false;
  for (const auto& [name, value] : table.items()) {
    if (name.empty() || !std::ranges::all_of(name, IsNameCharacter)) return false;
    if (!prefix.empty() && !value.is_object()) {
      settings[prefix + name] = value;
    } else if (!Flatten(value, prefix + name + '.', settings)) {
      return false;
    }
  }
  return true;
}

// The variables get stand-ins for values, since the config has either masks or secrets there.
std::optional<Settings> SettingsOf(const format1::Plan& stored) {
  Settings settings;
  if (NestsTooDeeply(stored.config_json()) ||
      !Flatten(json::parse(stored.config_json(), nullptr, /*allow_exceptions=*/false), "", settings))
    return std::nullopt;
  settings.erase(kEnvironment);
  for (const std::string& assignment : stored.job().environment())
    settings[kEnvironment].push_back(VariableName(assignment) + "=stored");
  return settings;
}

// JSON spells numbers, texts and lists as TOML does.
std::string Line(const std::string& key, const json& value) { return key + " = " + value.dump(); }

std::string TomlOf(const Settings& settings) {
  std::string text;
  for (const auto& [key, value] : settings) text += Line(key, value) + '\n';
  return text;
}

// Of a plan in either format.
std::vector<int64_t> LayersByStage(const auto& plan) {
  std::map<uint32_t, uint32_t> by_first_layer;
  for (const auto& program : plan.programs()) {
    for (const auto& block : program.blocks()) {
      if (block.layers() > 0) by_first_layer[block.first_layer()] = block.layers();
    }
  }
  std::vector<int64_t> layers;
  layers.reserve(by_first_layer.size());
  for (const auto& [first, count] : by_first_layer) layers.push_back(count);
  return layers;
}

// A release without `model.pad_token` trained that row, and this one starts from imported weights only if the
// config makes the choice.
bool OwesPadToken(const format1::Plan& stored, const Spec& spec) {
  return !spec.checkpoint.init_from.empty() &&
         std::ranges::count(stored.keys(), "model.pad_token", &format1::ConfigKey::name) == 0;
}

// Only what changes the outcome is added, so that a resume lists no key as changed without cause.
Settings FindAdditions(const format1::Plan& stored, Config config) {
  Spec& spec = config.spec;
  Settings additions;
  if (OwesPadToken(stored, spec)) additions["model.pad_token"] = -1;
  // A release without the key validated on the blend, and the run's losses should stay comparable.
  if (!config.origins.contains("data.eval_mode") && !config.settings.data().evaluated().empty())
    additions["data.eval_mode"] = "blend";

  pb::Plan plan = Compile(config);
  // Another balance would move memory between the ranks, and the run might no longer fit.
  const std::vector<int64_t> before = LayersByStage(stored);
  if (const std::vector<int64_t> now = LayersByStage(plan);
      spec.parallel.stage_layers.empty() && before != now && before.size() == now.size() &&
      std::accumulate(before.begin(), before.end(), int64_t{0}) == spec.model.layers) {
    additions["parallel.stage_layers"] = spec.parallel.stage_layers = before;
    plan = Compile(config);
  }

  // A plan that was a trial stays one.
  if (stored.training().trial_seconds() > 0 || !ReviewIntent(config, plan)) return additions;
  if (spec.data.paths.empty()) {
    additions["data.synthetic"] = true;
  } else {
    additions["checkpoint.dir"] = "";
  }
  return additions;
}

}  // namespace

Migration::Migration(const pb::PlanFile& file, const ConfigSource& given) {
  format1::Plan stored;
  std::optional<Settings> settings = stored.ParseFromString(file.plan()) ? SettingsOf(stored) : std::nullopt;
  if (!settings)
    throw Error("{} cannot be migrated: the config inside it cannot be read; compile its own config",
                given.name);
  plan_name_ = stored.name();
  environment_.assign(stored.job().environment().begin(), stored.job().environment().end());
  stored_reserve_bytes_ = static_cast<int64_t>(stored.reserve_bytes());
  source_ = {.name = "the config in " + given.name, .text = TomlOf(*settings)};

  // The overrides stay out of this, or a run that they make expensive would pass as meant.
  Diagnostics reported_later;
  try {
    if (std::optional<Config> config = Load(reported_later)) {
      for (const auto& [key, value] : FindAdditions(stored, *std::move(config))) {
        (*settings)[key] = value;
        additions_.push_back(Line(key, value));
      }
      source_.text = TomlOf(*settings);
    }
  } catch (const TooLarge& error) {
    throw Error("{} cannot be migrated: {}", given.name, error.what());
  }
  source_.overrides = given.overrides;
}

std::optional<Config> Migration::Load(Diagnostics& diagnostics) const {
  std::optional<Config> config = LoadConfig(source_, diagnostics);
  if (!config) return std::nullopt;
  config->settings.set_name(plan_name_);
  const auto origin = config->origins.find(kEnvironment);
  if (origin != config->origins.end() && origin->second.file == config->origins.at("").file) {
    config->spec.job.environment = environment_;
    config->settings.mutable_job()->mutable_environment()->Assign(environment_.begin(), environment_.end());
  }
  return config;
}

}  // namespace mplan
