#include "compiler/import/draft.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "compiler/config/layer.h"
#include "compiler/config/text.h"

namespace mplan::importer {
namespace {

std::string AsToml(const Value& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return Quoted(*text);
  const auto* texts = std::get_if<std::vector<std::string>>(&value);
  if (texts == nullptr) return FormatValue(value);
  std::vector<std::string> items;
  for (const std::string& text : *texts) items.push_back(Quoted(text));
  const std::string line = "[" + Join(items, ", ") + "]";
  return line.size() < 80 || items.size() == 1 ? line : "[\n  " + Join(items, ",\n  ") + ",\n]";
}

}  // namespace

std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : ToValidUtf8(text)) {
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += IsControl(c) ? fmt::format("\\u{:04x}", static_cast<int>(c)) : std::string(1, c);
  }
  return quoted + '"';
}

Draft::Draft(Session& session) : session_(session) {
  Diagnostics faults;
  Layer overrides;
  for (const std::string& assignment : session.request.overrides)
    Overlay(table_, ReadOverride(table_, assignment, faults), overrides);
  for (const Diagnostic& fault : faults) session.report.Add(fault);
  for (auto& [key, setting] : overrides.settings) {
    if (!setting.value) continue;
    // The config would look for a profile's file beside itself.
    std::error_code ignored;
    if (key == "cluster.profile" &&
        std::filesystem::is_regular_file(std::get<std::string>(*setting.value), ignored))
      setting.value = std::filesystem::absolute(std::get<std::string>(*setting.value)).string();
    entries_[key] = {.value = *setting.value, .is_override = true};
  }
}

bool Draft::IsOverridden(const std::string& key) const {
  return std::ranges::any_of(KeyList{key} + table_.Rivals(*table_.Find(key)), [this](const std::string& one) {
    return Has(one) && entries_.at(one).is_override;
  });
}

void Draft::Parse(const std::string& key, const std::string& text, const Reason& reason) {
  if (IsOverridden(key)) return;
  if (HasUnknown(text)) {
    Diagnostic fault =
        session_.unknowns.Explain(reason.place, "`" + (reason.flag.empty() ? key : reason.flag) + "`", text);
    fault.hints.push_back(fmt::format("`--set {}=VALUE` gives the key directly", key));
    session_.report.Add(fault);
    return;
  }
  Diagnostics faults;
  Layer layer = ReadOverride(table_, key + "=" + text, faults);
  for (Diagnostic& fault : faults) {
    fault.location = session_.report.Locate(reason.place);
    if (!reason.flag.empty()) fault.notes.push_back(fmt::format("its value comes from `{}`", reason.flag));
    session_.report.Add(fault);
  }
  if (const std::optional<Value>& value = layer.settings[key].value) Set(key, *value, reason);
}

void Draft::Set(const std::string& key, Value value, const Reason& reason) {
  if (!IsOverridden(key)) entries_[key] = {.value = std::move(value), .reason = reason};
}

void Draft::Erase(const std::string& key) {
  if (Has(key) && !entries_.at(key).is_override) entries_.erase(key);
}

void Draft::EraseRivals(const std::string& key) {
  for (const std::string& rival : table_.Rivals(*table_.Find(key))) Erase(rival);
}

int64_t Draft::Integer(const std::string& key, int64_t otherwise) const {
  return Has(key) ? std::get<int64_t>(entries_.at(key).value) : otherwise;
}

Draft::Text Draft::Write(const std::vector<std::string>& heading) const {
  Text text;
  for (const std::string& line : heading) text.toml += "# " + Printable(line) + "\n";
  for (const std::string& table : table_.Tables()) {
    std::string header = "\n[" + table + "]\n";
    for (const Key& key : table_.keys()) {
      if (TableOf(key.name) != table || !Has(key.name)) continue;
      const Entry& entry = entries_.at(key.name);
      text.toml += std::exchange(header, "");
      text.keys[static_cast<int>(std::ranges::count(text.toml, '\n')) + 1] = key.name;
      const std::string line = fmt::format("{} = {}", LeafOf(key.name), AsToml(entry.value));
      text.toml += entry.reason.comment.empty()
                       ? line + "\n"
                       : fmt::format("{:<30}  # {}\n", line, Printable(entry.reason.comment));
    }
  }
  for (const auto& [samples, batch] : batch_phases_) {
    text.keys[static_cast<int>(std::ranges::count(text.toml, '\n')) + 1] = "train.global_batch";
    text.toml += fmt::format("\n[[phase]]\ntrain.samples = {}\ntrain.global_batch = {}\n", samples, batch);
  }
  return text;
}

}  // namespace mplan::importer
