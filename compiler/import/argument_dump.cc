#include "compiler/import/argument_dump.h"

#include <fmt/core.h>

#include <array>

#include "compiler/config/text.h"
#include "compiler/import/flag_table.h"
#include "compiler/import/shell/syntax.h"

namespace mplan::importer {
namespace {

struct Entry {
  std::string value;
  Place place;
};

// The dump names Python's attributes, and these differ from their flags.
struct Renaming {
  std::string_view attribute;
  std::string_view flag;
  bool is_negated = false;
};

constexpr std::array<Renaming, 6> kRenamings = {{
    {"add_bias_linear", "disable-bias-linear", true},
    {"add_position_embedding", "no-position-embedding", true},
    {"bias_gelu_fusion", "no-bias-gelu-fusion", true},
    {"fp8", "fp8-format"},
    {"fp4", "fp4-format"},
    {"microbatch_group_size_per_vp_stage", "microbatch-group-size-per-virtual-pipeline-stage"},
}};

// "  name ...... value", after whatever the launcher puts before each line.
void ReadEntry(std::string_view line, Place place, std::map<std::string, Entry>& entries) {
  const size_t dots = line.find(" .");
  const size_t value = line.find_first_not_of('.', dots + 1);
  if (dots == std::string_view::npos || value == std::string_view::npos || line[value] != ' ') return;
  const size_t start = line.find_last_of(" :", dots - 1) + 1;
  if (start >= dots || !IsName(line.substr(start, dots - start))) return;
  entries[std::string(line.substr(start, dots - start))] = {std::string(Trim(line.substr(value))),
                                                            place.After(start)};
}

// The items of a Python list, or else the one value.
std::vector<std::string> Values(std::string_view text) {
  if (!text.starts_with('[') || !text.ends_with(']')) return {std::string(text)};
  std::vector<std::string> items;
  for (text = Trim(text.substr(1, text.size() - 2)); !text.empty(); text = Trim(text)) {
    const size_t quotes = text[0] == '\'' || text[0] == '"' ? 1 : 0;
    const size_t end = std::min(text.find(quotes > 0 ? text[0] : ',', quotes), text.size());
    items.emplace_back(text.substr(quotes, end - quotes));
    text.remove_prefix(std::min(end + quotes + 1, text.size()));
  }
  return items;
}

// Returns whether the table knows it.
bool AddFlag(const std::string& attribute, const Entry& entry, Launch& launch) {
  Renaming renaming{attribute, attribute};
  for (const Renaming& known : kRenamings) renaming = known.attribute == attribute ? known : renaming;
  if (renaming.is_negated ? entry.value != "False"
                          : entry.value.empty() || IsAmong(entry.value, "None False []"))
    return true;
  const Flag* flag = FindFlag(renaming.flag);
  if (flag == nullptr) return false;
  // The note on `--eod-mask-loss` depends on this one.
  if (flag->row->verdict == FlagRow::Verdict::kHarmless && flag->name != "calculate-per-token-loss")
    return true;
  launch.arguments.push_back("--" + flag->name);
  launch.flag_places[launch.arguments.back()] = entry.place;
  if (flag->arity == Flag::Arity::kNone) return true;
  const std::vector<std::string> values = Values(entry.value);
  const bool is_split = flag->arity == Flag::Arity::kMany || values.size() == 1;
  for (const std::string& value : is_split ? values : std::vector{entry.value})
    launch.arguments.push_back(value);
  return true;
}

}  // namespace

std::optional<Launch> ReadArgumentDump(Session& session) {
  const std::string_view text = session.report.Text(0);
  const size_t header = text.find("----- arguments -----");
  if (header == std::string_view::npos) return std::nullopt;
  const size_t end = text.find("--- end of arguments ---", header);

  Launch launch{.place = {.offset = static_cast<int>(header)}, .is_from_log = true};
  std::map<std::string, Entry> entries;
  for (const std::string_view line : Split(text.substr(header, end - header), "\n"))
    ReadEntry(line, {.offset = static_cast<int>(line.data() - text.data())}, entries);
  if (!entries.contains("hidden_size") && text.starts_with('#')) return std::nullopt;
  if (end == std::string_view::npos)
    session.report.Refuse(launch.place, "bad-log", "the log ends in the middle of its arguments");

  // These defaults of Megatron-LM's are idle while their switch is off.
  if (entries.contains("fim_data")) entries.erase("fim_rate");
  if (!entries.contains("fmoefy") || entries["fmoefy"].value != "True") entries.erase("top_k");

  int unjudged = 0;
  for (const auto& [attribute, entry] : entries) unjudged += AddFlag(attribute, entry, launch) ? 0 : 1;
  if (entries.contains("world_size")) launch.logged_world_size = entries["world_size"].value;
  constexpr std::string_view kVocabulary = "> padded vocab (size: ";
  if (const size_t found = text.find(kVocabulary, header); found != std::string_view::npos) {
    const std::string_view rest = text.substr(found + kVocabulary.size());
    launch.logged_vocabulary = rest.substr(0, rest.find_first_not_of("0123456789"));
  }
  if (unjudged > 0) {
    session.report.Warn(
        launch.place, "unjudged-settings",
        fmt::format("{} settings that the importer does not know are taken to be Megatron-LM's defaults",
                    unjudged),
        {"a log does not say which were chosen; import the script to have every flag judged"});
  }
  return launch;
}

}  // namespace mplan::importer
