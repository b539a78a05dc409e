#include "runtime/data/mdata/stored_parts.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "runtime/checkpoint/file.h"
#include "support/error.h"
#include "support/json_nesting.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// A part's index is the last of its files to appear.
std::vector<std::string> PartsMadeFor(const fs::path& prefix) {
  std::vector<std::string> parts;
  const fs::path folder = prefix.has_parent_path() ? prefix.parent_path() : ".";
  if (!is_directory(folder)) return parts;
  const std::string start = prefix.filename();
  for (const fs::path& path : ReadFolder(folder)) {
    const std::string name = path.filename();
    if (name.starts_with(start) && fnmatch(".part-*-of-*[0-9].idx", name.c_str() + start.size(), 0) == 0)
      parts.push_back(prefix.parent_path() / path.stem());
  }
  return parts;
}

std::vector<std::string> Prefixes(const std::vector<std::string>& arguments) {
  std::vector<std::string> prefixes;
  std::set<std::string> by_file;
  for (const fs::path argument : arguments) {
    const fs::path ending = argument.extension();
    if (ending == ".partial") continue;  // A killed task's, which a pattern takes too.
    if (ending == ".bin" || ending == ".idx" || ending == ".mdata") {
      // A pattern names each part three times.
      const std::string prefix = argument.parent_path() / argument.stem();
      if (by_file.insert(prefix).second) prefixes.push_back(prefix);
    } else if (const std::vector<std::string> parts = PartsMadeFor(argument); !parts.empty()) {
      prefixes.insert(prefixes.end(), parts.begin(), parts.end());
    } else {
      prefixes.push_back(argument);
    }
  }
  return prefixes;
}

StoredPart ReadPart(const std::string& prefix) {
  const std::string path = TokenizerRecordPath(prefix);
  if (!fs::exists(prefix + ".idx")) throw Error("there is no {0}.idx, and no {0}.part-*.idx", prefix);
  if (!fs::exists(path)) throw Error("{} is missing, which would say what part {} is", path, prefix);
  const std::string text = ReadWholeFile(path);
  try {
    const json content = NestsTooDeeply(text) ? json() : json::parse(text);
    StoredPart part{.prefix = prefix, .tokenizer = content.at("tokenizer").get<TokenizerRecord>()};
    if (!content.contains("part"))
      throw Error("{} is a whole dataset, and no part; to train on several, list them in `data.paths`",
                  prefix);
    part.record = content.at("part").get<PartRecord>();
    if (part.record.index < 0 || part.record.index >= part.record.count || part.record.count > kMostParts)
      throw Damage(path, "its part's number is out of range");
    return part;
  } catch (const json::exception& error) {
    throw Damage(path, error.what());
  }
}

void RequireSameRecipe(const StoredPart& first, const StoredPart& other) {
  std::vector<std::string> differences;
  if (first.record.count != other.record.count)
    differences.push_back(
        fmt::format("the number of parts ({} and {})", first.record.count, other.record.count));
  for (const auto& [name, value] : first.record.recipe) {
    const auto found = other.record.recipe.find(name);
    const std::string theirs = found == other.record.recipe.end() ? "none" : found->second;
    if (value != theirs) differences.push_back(fmt::format("{} ({} and {})", name, value, theirs));
  }
  if (differences.empty()) return;
  throw Error(
      "{} and {} differ in {}; remove the parts that do not belong, or make them again with the same command",
      first.prefix, other.prefix, fmt::join(differences, ", and in "));
}

// As `sbatch --array` takes them: "0,3-5". The parts are sorted.
std::string MissingNumbers(const std::vector<StoredPart>& parts) {
  std::vector<std::string> runs;
  int next = 0;
  const auto skip_to = [&](int index) {
    if (index > next)
      runs.push_back(index == next + 1 ? std::to_string(next) : fmt::format("{}-{}", next, index - 1));
    next = index + 1;
  };
  for (const StoredPart& part : parts) skip_to(part.record.index);
  skip_to(parts.front().record.count);
  return fmt::format("{}", fmt::join(runs, ","));
}

}  // namespace

std::vector<StoredPart> FindParts(const std::vector<std::string>& arguments) {
  std::vector<StoredPart> parts;
  for (const std::string& prefix : Prefixes(arguments)) parts.push_back(ReadPart(prefix));
  if (parts.empty()) throw Error("only unfinished files were named");
  const auto index_of = [](const StoredPart& part) { return part.record.index; };
  std::ranges::stable_sort(parts, {}, index_of);
  for (const StoredPart& part : parts) RequireSameRecipe(parts.front(), part);
  if (const auto twice = std::ranges::adjacent_find(parts, {}, index_of); twice != parts.end())
    throw Error("part {} is given twice, as {} and as {}", twice->record.index, twice->prefix,
                (twice + 1)->prefix);
  const int count = parts.front().record.count;
  if (std::ssize(parts) < count) {
    throw Error(
        "of the {0} parts that {1} belongs to, these are missing: {2}; make them with `--parts {0}`, and "
        "`--part` or "
        "`sbatch --array={2}`",
        count, parts.front().prefix, MissingNumbers(parts));
  }
  return parts;
}

}  // namespace mplan
