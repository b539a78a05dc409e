#include "runtime/checkpoint/mckpt/same_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>

#include "schema/hugging_face/config.h"

namespace mplan {
namespace {

using nlohmann::json;

constexpr size_t kMostDifferences = 8;

// They steer only the training or its layout. A checkpoint does not store what a key affects, as a plan does.
constexpr auto kTrainingKeys = std::to_array<std::string_view>(
    {"model.seq_length", "model.pad_token", "model.hidden_dropout", "model.attention_dropout",
     "model.init_std", "model.z_loss", "model.mtp.loss_weight", "model.moe.experts_per_rank",
     "model.moe.router_init", "model.moe.balance_loss", "model.moe.z_loss", "model.moe.capacity_factor",
     "model.moe.bias_update_rate"});

// Each key's value in the two, or null.
using Values = std::map<std::string, std::array<json, 2>>;

void Collect(const json& value, const std::string& key, int side, Values& values) {
  if (!value.is_object()) {
    values[key][side] = value;
    return;
  }
  for (const auto& [name, inner] : value.items()) Collect(inner, key + "." + name, side, values);
}

// As is a key that a table leaves out.
bool IsOff(const json& value) { return value.empty() || value == false || value == 0; }

std::string Show(const json& value) { return value.is_null() ? "unset" : value.dump(); }

std::vector<std::string> CompareKeys(const json& first, const json& other) {
  Values values;
  Collect(first, "model", 0, values);
  Collect(other, "model", 1, values);
  std::vector<std::string> differences;
  for (const auto& [key, pair] : values) {
    if (pair[0] == pair[1] || std::ranges::all_of(pair, IsOff) || std::ranges::count(kTrainingKeys, key) > 0)
      continue;
    differences.push_back(fmt::format("`{}` is {} and {}", key, Show(pair[0]), Show(pair[1])));
  }
  return differences;
}

// An import, or an earlier release, leaves out keys that have their defaults. An export spells all tables
// alike.
bool ExportAlike(const json& first, const json& other) {
  const auto respelt = [](const json& model) {
    return hf::ReadConfig(hf::WriteConfig(model, nullptr)).model;
  };
  try {
    return CompareKeys(respelt(first), respelt(other)).empty();
  } catch (const Error&) {
    return false;
  }
}

std::vector<std::string> CompareShapes(const Shapes& first, const Shapes& other) {
  const auto show = [](const Shapes& shapes, const std::string& name) {
    const auto found = shapes.find(name);
    return found == shapes.end() ? "absent" : fmt::format("{} x {}", found->second.rows, found->second.cols);
  };
  Shapes all = first;
  all.insert(other.begin(), other.end());
  std::vector<std::string> differences;
  for (const auto& [name, box] : all) {
    if (show(first, name) != show(other, name))
      differences.push_back(fmt::format("`{}` is {} and {}", name, show(first, name), show(other, name)));
  }
  return differences;
}

}  // namespace

void RequireSameModel(const Checkpoint& first, const Checkpoint& other) {
  std::vector<std::string> differences = CompareKeys(first.model(), other.model());
  if (differences.empty() || ExportAlike(first.model(), other.model()))
    differences = CompareShapes(first.shapes(), other.shapes());
  if (differences.size() > kMostDifferences) {
    differences[kMostDifferences - 1] = fmt::format("and {} more", differences.size() - kMostDifferences + 1);
    differences.resize(kMostDifferences);
  }
  if (!differences.empty()) {
    throw Error("{} and {} hold different models: {}", first.path().string(), other.path().string(),
                fmt::join(differences, "; "));
  }
  if (first.tokenizer() && other.tokenizer() &&
      first.tokenizer()->fingerprint != other.tokenizer()->fingerprint) {
    throw Error("{} and {} were trained with different tokenizers, {} and {}", first.path().string(),
                other.path().string(), first.tokenizer()->name, other.tokenizer()->name);
  }
}

}  // namespace mplan
