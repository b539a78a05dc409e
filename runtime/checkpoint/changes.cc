#include "runtime/checkpoint/changes.h"

#include <algorithm>
#include <array>
#include <map>

#include "schema/error.h"

namespace mplan {
namespace {

using nlohmann::json;

// Keys of [model] that steer the training, and leave the meaning of the weights alone. The shapes
// settle the number of experts, however it is given.
constexpr std::array<std::string_view, 9> kFreeKeys = {
    "model.seq_length", "model.hidden_dropout",      "model.attention_dropout",
    "model.init_std",   "model.moe.router_init",     "model.moe.balance_loss",
    "model.moe.z_loss", "model.moe.capacity_factor", "model.moe.experts_per_rank"};
constexpr size_t kMostDifferences = 8;

// Null where that side lacks the key.
struct Change {
  json before;
  json after;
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

// With what releases from before these keys did. For `rope_fraction`, no shape would tell.
json WithImpliedKeys(json config) {
  if (config.contains("/model/rope_base"_json_pointer)) config["model"].emplace("rope_fraction", 1.0);
  if (config.contains("/data/paths"_json_pointer)) config["data"].emplace("order", "single");
  return config;
}

// A switch that one release lacks is off there.
bool IsOff(const json& value) { return value.is_null() || (value.is_boolean() && !value.get<bool>()); }

Changes Compare(const json& before, const json& after, const std::string& table) {
  Changes changes;
  Collect(before, table, &Change::before, changes);
  Collect(after, table, &Change::after, changes);
  std::erase_if(changes, [](const auto& entry) { return entry.second.before == entry.second.after; });
  return changes;
}

std::string Show(const json& value) { return value.is_null() ? "unset" : value.dump(); }

std::string Describe(const std::string& key, const Change& change) {
  return fmt::format("{}: {} -> {}", key, Show(change.before), Show(change.after));
}

std::vector<std::string> CompareShapes(const Shapes& stored, const Shapes& planned) {
  std::vector<std::string> differences;
  for (const auto& [name, box] : planned) {
    const auto found = stored.find(name);
    if (found == stored.end()) {
      differences.push_back(fmt::format("it lacks `{}`", name));
    } else if (found->second != box) {
      differences.push_back(fmt::format("`{}` is {} x {} there and {} x {} in the plan", name,
                                        found->second.rows, found->second.cols, box.rows, box.cols));
    }
  }
  for (const auto& [name, box] : stored) {
    if (!planned.contains(name)) differences.push_back(fmt::format("the plan lacks `{}`", name));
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

std::vector<std::string> DescribeChanges(const json& before, const json& after) {
  std::vector<std::string> lines;
  for (const auto& [key, change] : Compare(WithImpliedKeys(before), WithImpliedKeys(after), "")) {
    // A config holds every table that its release knows.
    const std::string table = key.substr(0, key.find('.'));
    if (!before.contains(table) || !after.contains(table)) continue;
    if (!IsOff(change.before) || !IsOff(change.after)) lines.push_back(Describe(key, change));
  }
  return lines;
}

std::vector<std::string> RequireSameModel(const pb::Plan& plan, const WeightSource& source,
                                          const std::filesystem::path& path, Start start) {
  std::vector<std::string> allowed;
  std::vector<std::string> differences;
  const json stored = WithImpliedKeys({{"model", source.model()}});
  const json planned = WithImpliedKeys(ConfigOf(plan));
  for (const auto& [key, change] : Compare(stored.at("model"), planned.at("model"), "model")) {
    // A key that one side lacks follows from another key, or is newer than the stored weights.
    if (change.before.is_null() || change.after.is_null() || std::ranges::count(kFreeKeys, key) > 0) continue;
    if (start == Start::kFineTune && (key.starts_with("model.rope_") || key == "model.norm_epsilon")) {
      allowed.push_back(Describe(key, change));
    } else {
      differences.push_back(
          fmt::format("`{}` is {} there and {} in the plan", key, Show(change.before), Show(change.after)));
    }
  }
  if (differences.empty()) differences = CompareShapes(source.shapes(), ShapesOf(plan));
  if (differences.empty()) return allowed;
  if (differences.size() > kMostDifferences) {
    differences[kMostDifferences - 1] = fmt::format("and {} more", differences.size() - kMostDifferences + 1);
    differences.resize(kMostDifferences);
  }
  throw Error("{} holds a different model: {}. {}", path.string(), fmt::join(differences, "; "),
              start == Start::kResume
                  ? "Undo that change, or give the new model its own `checkpoint.dir`"
                  : "Make [model] match it; `mckpt import` writes that table for a Hugging Face folder");
}

}  // namespace mplan
