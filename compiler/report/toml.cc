#include "compiler/report/toml.h"

#include <fmt/format.h>

#include <algorithm>

#include "compiler/config/key.h"
#include "compiler/report/json.h"

namespace mplan {
namespace {

// A built-in profile's keys stay with its name, and a key without effect is dropped.
bool IsWorthWriting(const std::string& key, const Config& config, const Diagnostics& warnings) {
  const auto origin = config.origins.find(key);
  if (origin == config.origins.end() || origin->second.file == "profile " + config.spec.cluster.profile)
    return false;
  return std::ranges::none_of(warnings, [&key](const Diagnostic& warning) {
    return warning.code == "no-effect" && warning.message.starts_with('`' + key + '`');
  });
}

}  // namespace

std::string AsToml(const Config& config, const Diagnostics& warnings) {
  Json settings = StoredSettings(config.settings);
  // The resolved config masks its values.
  if (settings.contains("job.environment")) settings["job.environment"] = config.spec.job.environment;
  Json tables = Json::object();
  for (const auto& entry : settings.items()) {
    if (!IsWorthWriting(entry.key(), config, warnings)) continue;
    // JSON spells numbers, texts and lists as TOML does.
    const bool is_long = entry.key().starts_with("cluster.measured.");
    tables[std::string(TableOf(entry.key()))].push_back(
        fmt::format("{} = {}\n", LeafOf(entry.key()), is_long ? entry.value().dump(2) : Dump(entry.value())));
  }
  std::string text;
  for (const auto& table : tables.items()) {
    text += fmt::format("{}[{}]\n", text.empty() ? "" : "\n", table.key());
    for (const Json& line : table.value()) text += line.get<std::string>();
  }
  return text;
}

}  // namespace mplan
