#include "runtime/data/mdata/inputs.h"

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <set>
#include <span>

#include "runtime/checkpoint/file.h"
#include "runtime/data/dataset_writer.h"
#include "runtime/data/mdata/input_format.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

// What people, desktops, Spark and Hugging Face's `datasets` put beside a corpus.
constexpr auto kSideFiles = std::to_array<const char*>(
    {"readme",           "readme.md",     "readme.txt",        "readme.rst",
     "licen[cs]e",       "licen[cs]e.md", "licen[cs]e.txt",    "md5sums",
     "sha256sums",       "*.md5",         "*.sha256",          "*.crc",
     "*.lock",           "thumbs.db",     "desktop.ini",       "__macosx",
     "_success",         "_metadata",     "_common_metadata",  "_temporary",
     "_started_*",       "_committed_*",  "dataset_info.json", "dataset_infos.json",
     "dataset_dict.json"});
// These are the library's only beside its dataset_info.json. The results of its `map` would repeat the text.
constexpr std::array kDatasetsFiles = {"state.json", "cache-*.arrow"};

bool Matches(const fs::path& path, std::span<const char* const> patterns) {
  return std::ranges::any_of(patterns, [&](const char* pattern) {
    return fnmatch(pattern, path.filename().c_str(), FNM_CASEFOLD) == 0;
  });
}

bool IsSideFile(const fs::path& path) {
  return path.filename().native().starts_with('.') || Matches(path, kSideFiles) ||
         (Matches(path, kDatasetsFiles) && exists(path.parent_path() / "dataset_info.json"));
}

void RequireReadable(const fs::path& path) {
  if (access(path.c_str(), R_OK) != 0) throw Error("cannot read {}: {}", path.string(), std::strerror(errno));
}

struct Listing {
  std::vector<fs::path> files;
  std::vector<std::string> left_out;
  std::set<fs::path> folders;  // Without links.
};

void Walk(const fs::path& folder, Listing& listing) {
  for (const fs::path& path : ReadFolder(folder)) {
    if (IsSideFile(path)) {
      listing.left_out.push_back(path);
      continue;
    }
    RequireReadable(path);
    if (is_regular_file(path)) {
      listing.files.push_back(path);
    } else if (!is_directory(path)) {
      throw Error("{} is a pipe, a socket or a device; move it out of the folder", path.string());
    } else if (listing.folders.insert(canonical(path)).second) {
      Walk(path, listing);
    } else {
      listing.left_out.push_back(path.string() + " (a folder that is read under another name)");
    }
  }
}

void Report(const std::string& folder, Listing listing) {
  constexpr size_t kMostNames = 20;
  std::vector<std::string>& names = listing.left_out;
  if (names.size() > kMostNames) {
    names[kMostNames - 1] = fmt::format("and {} more", FormatCount(std::ssize(names) - kMostNames + 1));
    names.resize(kMostNames);
  }
  fmt::print(
      stderr, "note: found {} file{} in {}{}{}\n", FormatCount(std::ssize(listing.files)),
      listing.files.size() == 1 ? "" : "s", folder,
      names.empty() ? "" : ", and left out what is hidden or describes the data: ", fmt::join(names, ", "));
}

void AddFolder(const std::string& folder, const std::string& prefix, std::vector<Input>& inputs) {
  Listing listing{.folders = {fs::canonical(folder)}};
  Walk(folder, listing);
  // A second run, or another task, would read what this one writes.
  const fs::path output = weakly_canonical(fs::absolute(prefix).parent_path());
  for (fs::path above = output; above.has_relative_path() && !IsSideFile(above);
       above = above.parent_path()) {
    if (listing.folders.contains(above))
      throw Error("{} is a folder of inputs, and the output would be in it; choose another `-o`", folder);
  }
  Report(folder, listing);
  if (listing.files.empty()) throw Error("{} holds no file to read", folder);
  const bool has_records =
      std::ranges::any_of(listing.files, [](const fs::path& file) { return IsNamedAsRecords(file); });
  for (const fs::path& file : listing.files)
    inputs.push_back({.path = file, .size = file_size(file), .among_records = has_records});
}

}  // namespace

std::vector<Input> ListInputs(const std::vector<std::string>& arguments, const std::string& prefix) {
  std::vector<Input> inputs;
  for (const std::string& argument : arguments) {
    if (argument == "-") {
      inputs.push_back({.path = argument});
      continue;
    }
    RequireReadable(argument);
    if (fs::is_directory(argument)) {
      AddFolder(argument, prefix, inputs);
      continue;
    }
    for (const std::string& output : DatasetWriter::Paths(prefix)) {
      std::error_code ignored;
      if (fs::equivalent(argument, output, ignored))
        throw Error("{} is an input, and the output would replace it; choose another `-o`", argument);
    }
    inputs.push_back({.path = argument});
    if (fs::is_regular_file(argument)) inputs.back().size = fs::file_size(argument);
  }
  return inputs;
}

void CheckInput(const Input& input, const DocumentOptions& options) {
  if (!input.size) return;  // A pipe can be read only once.
  const bool is_text = CheckFormat(input.path, options) == InputKind::kText;
  if (is_text && input.among_records && *input.size > 0 && options.format == InputFormat::kAuto) {
    throw Error(
        "{} is plain text in a folder of Parquet, Arrow or JSONL files; name the files or subfolders that "
        "hold "
        "the corpus",
        input.path);
  }
}

}  // namespace mplan
