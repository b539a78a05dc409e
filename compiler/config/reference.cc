#include "compiler/config/reference.h"

#include <fmt/core.h>

#include <array>

#include "compiler/config/keys.h"
#include "compiler/config/presets.h"
#include "compiler/config/text.h"

namespace mplan {
namespace {

std::string Values(const Key& key) {
  constexpr std::array kTypeNames = {"`true` or `false`", "integer",         "number",       "text",
                                     "list of integers",  "list of numbers", "list of texts"};
  if (!key.choices.empty()) return Alternatives(key.ChoiceNames(), "`");
  const std::string type = kTypeNames.at(static_cast<size_t>(key.type));
  if (key.form.matches != nullptr) return fmt::format("{}: {}", type, key.form.description);
  return key.range.high > 0 ? fmt::format("{}, {}", type, key.range.Describe()) : type;
}

std::string Row(const KeyTable& table, const Key& key) {
  std::string meaning = key.help;
  if (key.condition) meaning += fmt::format(" Needs {}.", key.condition->description);
  if (key.effect == Effect::kModel) meaning += " Fixed by stored weights.";
  if (key.effect == Effect::kAdaptable) meaning += " Fixed within a run.";
  KeyList rivals = table.Rivals(key);
  for (std::string& rival : rivals) rival = std::string(LeafOf(rival));
  if (!rivals.empty()) meaning += fmt::format(" Not with {}.", Alternatives(rivals, "`"));
  return fmt::format("| `{}` | {} | {} | {} |\n", LeafOf(key.name), Values(key),
                     key.required ? "required" : key.default_description, meaning);
}

std::string PresetTable(std::string_view title, std::span<const Preset> presets) {
  std::string text = fmt::format("\n### {}\n\n| Name | Description |\n|---|---|\n", title);
  for (const Preset& preset : presets)
    text += fmt::format("| `{}` | {} |\n", preset.name, preset.description());
  return text;
}

}  // namespace

std::string ReferenceTables() {
  const KeyTable table;
  std::string text;
  for (const std::string& name : table.Tables()) {
    std::string rows;
    for (const Key& key : table.keys()) {
      if (TableOf(key.name) == name) rows += Row(table, key);
    }
    if (rows.empty()) continue;
    text += fmt::format("\n### `[{}]`\n\n| Key | Values | Default | Meaning |\n|---|---|---|---|\n{}", name,
                        rows);
  }
  return text + PresetTable("Presets", ModelPresets()) + PresetTable("Cluster profiles", ClusterProfiles());
}

}  // namespace mplan
