#include "runtime/data/mdata/input_format.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

#include "runtime/data/mdata/json_record.h"
#include "runtime/data/mdata/text_source.h"
#include "support/error.h"
#include "support/json_nesting.h"

namespace mplan {
namespace {

using nlohmann::json;

constexpr std::string_view kBlank = " \t\r\n\f\v";

[[noreturn]] void Refuse(const std::string& name, std::string_view kind, std::string_view way) {
  throw Error("{} looks like {}; {}, or use `--format text` to train on it as it stands", name, kind, way);
}

std::string Lowercase(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

std::string EndingOf(const std::string& path) {
  std::filesystem::path name = Lowercase(path);
  if (name.extension() == ".gz" || name.extension() == ".zst" || name.extension() == ".zstd")
    name.replace_extension();
  return name.extension();
}

bool IsOfJsonl(std::string_view ending) {
  return ending == ".jsonl" || ending == ".json" || ending == ".ndjson";
}

bool IsOfTable(std::string_view ending) {
  return ending == ".parquet" || ending == ".arrow" || ending == ".feather";
}

std::string_view Trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

// Those that are not blank.
std::vector<std::string_view> FirstLines(std::string_view text) {
  constexpr size_t kMost = 20;
  std::vector<std::string_view> lines;
  for (text = Trimmed(text); !text.empty() && lines.size() < kMost;) {
    lines.push_back(text.substr(0, text.find_first_of("\r\n")));
    text = Trimmed(text.substr(lines.back().size()));
  }
  return lines;
}

// It counts even if it is broken further on, so that it is reported rather than tokenized.
bool OpensObject(std::string_view text, char quote) {
  return text.starts_with('{') && Trimmed(text.substr(1)).starts_with(quote);
}

// Whether all of it is an array or an object, or the start of one that the stretch's end has cut.
bool IsJsonContainer(std::string_view text, bool cut) {
  constexpr size_t kLongestCutWord = 8;  // Of -Infinity.
  if ((!text.starts_with('[') && !text.starts_with('{')) || NestsTooDeeply(text)) return false;
  try {
    return json::parse(ToStandardJson(text)).is_structured();
  } catch (const json::exception& error) {
    const auto* syntax = dynamic_cast<const json::parse_error*>(&error);
    return cut && syntax != nullptr && syntax->byte + kLongestCutWord >= text.size();
  }
}

// How many records have each number of fields. Prose follows a comma with a space, or ends or indents a line
// with the delimiter, and none of those makes a field.
std::map<int, int> CountFields(std::string_view text, char delimiter) {
  std::map<int, int> records;
  int fields = 1;
  int filled = 0;
  bool at_start = true;
  const auto end_record = [&] {
    if (filled > 0) ++records[filled > 1 ? fields : 1];
    fields = 1;
    filled = 0;
    at_start = true;
  };
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at + 1);
    if (text[at] == '\n' || text[at] == '\r') {
      end_record();
    } else if (text[at] == delimiter && (delimiter == '\t' || !rest.starts_with(' '))) {
      ++fields;
      at_start = true;
    } else if (at_start && text[at] != ' ') {
      ++filled;
      at_start = false;
      // A doubled quote closes the field and opens it again.
      for (size_t open = at; open < text.size() && text[open] == '"'; open = at + 1)
        at = std::min(text.find('"', open + 1), text.size());
    }
  }
  end_record();
  return records;
}

// Most records agree on two or more fields. The others may be a title, a footer or cut short.
bool IsTable(std::string_view text, char delimiter) {
  int all = 0;
  int agreeing = 0;
  for (const auto& [fields, records] : CountFields(text, delimiter)) {
    all += records;
    if (fields > 1) agreeing = std::max(agreeing, records);
  }
  return agreeing >= 2 && 3 * agreeing >= 2 * all;
}

void RefuseTables(const std::string& ending, const std::string& name, std::string_view text) {
  const auto refuse = [&](std::string_view separator) {
    Refuse(name, "a table",
           fmt::format("convert it to JSONL, as pandas does with `read_csv(FILE, sep=\"{}\").to_json(OUT, "
                       "orient=\"records\", lines=True)`",
                       separator));
  };
  if (IsTable(text, '\t')) refuse("\\t");
  for (const std::string_view separator : {",", ";", "|"}) {
    if (IsTable(text, separator.front())) refuse(separator);
  }
  if (ending == ".csv" || ending == ".tsv") refuse(ending == ".csv" ? "," : "\\t");
}

void RefuseMarkup(const std::string& name, std::string_view text) {
  struct Markup {
    std::string_view opening;
    std::string_view kind;
  };
  constexpr std::array kMarkups = {Markup{"<?xml", "XML"},  Markup{"<mediawiki", "XML"},
                                   Markup{"<html", "HTML"}, Markup{"<!doctype html", "HTML"},
                                   Markup{"{\\rtf", "RTF"}, Markup{"warc/1.", "a web archive"}};
  for (const auto& [opening, kind] : kMarkups) {
    if (Lowercase(text.substr(0, opening.size())) == opening) Refuse(name, kind, "extract its text");
  }
}

}  // namespace

bool IsJsonl(const std::string& path, const std::string& name, std::string_view start) {
  const bool cut = start.size() >= TextSource::kShortestStretch;
  if (start.starts_with("\xef\xbb\xbf")) start.remove_prefix(3);
  const std::string_view text = Trimmed(start);
  const std::string ending = EndingOf(path);
  if (ending == ".bin" && std::filesystem::exists(std::filesystem::path(path).replace_extension(".idx")))
    throw Error("{} holds a dataset's tokens already; name it in `data.paths`", name);
  if (IsOfTable(ending)) {
    throw Error(
        "{} does not start as a Parquet or Arrow file does; if it is truncated or damaged, copy it again",
        name);
  }

  const std::vector<std::string_view> lines = FirstLines(text);
  if (IsJsonContainer(text, cut)) {
    if (text.starts_with('['))
      Refuse(name, "a JSON array", "for its objects, use `jq -c '.[]' FILE | mdata tokenize - -o PREFIX`");
    if (lines.size() > 1 && !IsJsonContainer(lines.front(), /*cut=*/false))
      Refuse(name, "one JSON object of many lines", "give one object a line, as `jq -c` prints them");
  }
  if (IsOfJsonl(ending) || OpensObject(text, '"')) return true;
  // Such as records under a title. Reading them as JSONL names the line at fault.
  const auto records = std::ranges::count_if(lines, [](std::string_view line) {
    return OpensObject(line, '"') ||
           (line.find('"') != std::string_view::npos && IsJsonContainer(line, /*cut=*/false));
  });
  if (2 * records > std::ssize(lines)) return true;
  if (OpensObject(text, '\'')) Refuse(name, "Python's dictionaries", "write each with `json.dumps`");
  RefuseMarkup(name, text);
  RefuseTables(ending, name, start);
  return false;
}

bool IsNamedAsRecords(const std::string& path) {
  return IsOfJsonl(EndingOf(path)) || IsOfTable(EndingOf(path));
}

}  // namespace mplan
