#include "runtime/checkpoint/changes.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "schema/segments.h"
#include "support/error.h"

namespace mplan {
namespace {

using nlohmann::json;

constexpr size_t kMostDifferences = 8;
// By Start.
constexpr std::array kWaysForward = {
    "Undo that change, or give the new model its own `checkpoint.dir`",
    "Give the branch its parent's [model]",
    "Make [model] match it; `mckpt import` writes that table for a Hugging Face folder",
    "A phase goes on with the model of the one before"};

// Null where that side lacks the key.
struct Change {
  json before;
  json after;
  json implied;
  std::optional<pb::ConfigKey::Effect> effect;  // None if the key is newer than the plan.
};
using Changes = std::map<std::string, Change>;

void Collect(const json& value, const std::string& key, json Change::* side, Changes& changes) {
  if (!value.is_object()) {
    changes[key].*side = value;
    return;
  }
  for (const auto& [name, inner] : value.items())
    Collect(inner, key.empty() ? name : key + "." + name, side, changes);
}

Changes Compare(const json& stored, const pb::Plan& plan) {
  Changes changes;
  Collect(stored, "", &Change::before, changes);
  Collect(ConfigOf(plan), "", &Change::after, changes);
  for (const pb::ConfigKey& key : plan.keys()) {
    const auto found = changes.find(key.name());
    if (found == changes.end()) continue;
    found->second.implied = json::parse(key.default_json(), nullptr, /*allow_exceptions=*/false);
    // The plan gives none where it follows from other keys, and has no effect.
    if (found->second.implied.is_discarded()) found->second.implied = found->second.after;
    found->second.effect = key.effect();
  }
  std::erase_if(changes, [](const auto& entry) {
    const Change& change = entry.second;
    // A switch that a release lacks is off there.
    const json implied = change.effect ? change.implied : json(false);
    return (change.before.is_null() ? implied : change.before) ==
           (change.after.is_null() ? implied : change.after);
  });
  return changes;
}

std::string Show(const json& value) { return value.is_null() ? "unset" : value.dump(); }

std::string ShowNames(const StateNames& names) {
  return names.empty() ? "no state" : fmt::format("`{}`", fmt::join(names, "` and `"));
}

std::string Describe(const std::string& key, const Change& change) {
  return fmt::format("{}: {} -> {}", key, Show(change.before), Show(change.after));
}

std::vector<std::string> CompareShapes(const Shapes& stored, const Shapes& planned, Start start) {
  const auto is_needed = [start](const std::string& name) {
    return start != Start::kFineTune || !IsOfPrediction(name);
  };
  std::vector<std::string> differences;
  for (const auto& [name, box] : planned) {
    const auto found = stored.find(name);
    if (found == stored.end()) {
      if (is_needed(name)) differences.push_back(fmt::format("it lacks `{}`", name));
    } else if (found->second != box) {
      differences.push_back(fmt::format("`{}` is {} x {} there and {} x {} in the plan", name,
                                        found->second.rows, found->second.cols, box.rows, box.cols));
    }
  }
  for (const auto& [name, box] : stored) {
    if (!planned.contains(name) && is_needed(name))
      differences.push_back(fmt::format("the plan lacks `{}`", name));
  }
  return differences;
}

}  // namespace

Shapes ShapesOf(const pb::Plan& plan) {
  Shapes shapes;
  for (const pb::Parameter& parameter : plan.parameters()) {
    shapes[parameter.name()] = {.rows = static_cast<int64_t>(parameter.rows()),
                                .cols = static_cast<int64_t>(parameter.cols())};
  }
  return shapes;
}

json ConfigOf(const pb::Plan& plan) {
  json config = json::parse(plan.config_json(), nullptr, /*allow_exceptions=*/false);
  if (!config.contains("model")) throw Error("the plan holds no config; compile it again");
  // They are long, and say nothing about the training.
  if (config.contains("cluster")) config["cluster"].erase("measured");
  return config;
}

std::vector<std::string> DescribeChanges(const json& stored, const pb::Plan& plan,
                                         pb::ConfigKey::Effect least) {
  std::vector<std::string> lines;
  for (const auto& [key, change] : Compare(stored, plan)) {
    // Earlier releases stored the model's keys also where they had no effect.
    const bool is_idle =
        key.starts_with("model.") && change.after.is_null() && change.effect == pb::ConfigKey::NONE;
    if (!is_idle && change.effect.value_or(pb::ConfigKey::NONE) >= least)
      lines.push_back(Describe(key, change));
  }
  return lines;
}

std::vector<std::string> RequireSameModel(const pb::Plan& plan, const WeightSource& source,
                                          const std::filesystem::path& path, Start start) {
  std::vector<std::string> allowed;
  std::vector<std::string> differences;
  for (const auto& [key, change] : Compare({{"model", source.model()}}, plan)) {
    if (!key.starts_with("model.") || (change.effect && change.effect < pb::ConfigKey::ADAPTABLE)) continue;
    if (!change.effect) {
      differences.push_back(
          fmt::format("`{}` is {} there, and the release that compiled the plan has no such key", key,
                      Show(change.before)));
    } else if (start != Start::kResume && change.effect == pb::ConfigKey::ADAPTABLE) {
      allowed.push_back(Describe(key, change));
    } else {
      differences.push_back(
          fmt::format("`{}` is {} there and {} in the plan", key, Show(change.before), Show(change.after)));
    }
  }
  if (differences.empty()) {
    differences = CompareShapes(source.shapes(), ShapesOf(plan), start);
    if (differences.empty()) return allowed;
    // One of these is the likely cause.
    differences.insert(differences.begin(), allowed.begin(), allowed.end());
  }
  if (differences.size() > kMostDifferences) {
    differences[kMostDifferences - 1] = fmt::format("and {} more", differences.size() - kMostDifferences + 1);
    differences.resize(kMostDifferences);
  }
  throw Error("{} holds a different model: {}. {}", path.string(), fmt::join(differences, "; "),
              kWaysForward.at(static_cast<size_t>(start)));
}

void RequireSameState(const pb::Plan& plan, const Manifest& manifest, const std::filesystem::path& path) {
  ForEachHeldParameter(plan,
                       [&](const pb::Parameter& parameter, const pb::Program&, const pb::Bucket& bucket) {
                         StateNames planned;
                         for (const pb::State& state : bucket.state()) planned.insert(state.name());
                         const StateNames& stored = manifest.state.at(parameter.name());
                         if (stored == planned) return;
                         throw Error(
                             "{} holds another optimizer's state: `{}` has {} there and {} in the plan. Undo "
                             "that change, or start "
                             "from its weights alone, with `checkpoint.init_from` and a new `checkpoint.dir`",
                             path.string(), parameter.name(), ShowNames(stored), ShowNames(planned));
                       });
}

}  // namespace mplan
