#include "runtime/checkpoint/folder.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "runtime/checkpoint/file.h"
#include "runtime/checkpoint/manifest.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;
using State = FolderEntry::State;

constexpr std::string_view kPrefix = "step-";
constexpr std::string_view kUnfinished = ".unfinished-";
constexpr std::string_view kDamaged = ".damaged";

std::string PlainName(int64_t step) { return fmt::format("{}{:08}", kPrefix, step); }

// Also where it cannot be told, since the next access then says why.
bool Absent(const fs::path& path) {
  std::error_code error;
  return !exists(path, error) && !error;
}

bool Present(const fs::path& path) {
  std::error_code ignored;
  return exists(path, ignored);
}

std::vector<fs::path> Children(const fs::path& folder) {
  return Absent(folder) ? std::vector<fs::path>() : ReadFolder(folder);
}

// Negative if its name has none.
int64_t StepOf(const fs::path& path) {
  const std::string name = path.filename();
  int64_t step = -1;
  if (name.starts_with(kPrefix))
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
  return step;
}

std::optional<FolderEntry> Recognise(const fs::path& path) {
  const std::string name = path.filename();
  const int64_t step = StepOf(path);
  if (step < 0 || !name.starts_with(PlainName(step))) return std::nullopt;
  const std::string suffix = name.substr(PlainName(step).size());
  if (suffix.empty()) return FolderEntry{path, step, State::kPublished};
  if (suffix.starts_with(kDamaged)) return FolderEntry{path, step, State::kDamaged};
  if (suffix.starts_with(kUnfinished)) return FolderEntry{path, step, State::kUnfinished};
  return std::nullopt;
}

void Remove(const fs::path& path) {
  std::error_code error;
  remove_all(path, error);
  if (error) throw Error("cannot remove {}: {}", path.string(), error.message());
}

bool IsMegatrons(const fs::path& path) {
  const std::string name = path.filename();
  const bool is_iteration = name.starts_with("iter_") && name.size() == 12 &&
                            name.find_first_not_of("0123456789", 5) == std::string::npos;
  return is_iteration || name == "latest_checkpointed_iteration.txt" || name.starts_with("mp_rank_") ||
         name.ends_with(".distcp");
}

}  // namespace

std::vector<FolderEntry> ListFolder(const fs::path& folder) {
  std::vector<FolderEntry> entries;
  for (const fs::path& child : Children(folder)) {
    if (std::optional<FolderEntry> entry = Recognise(child)) entries.push_back(std::move(*entry));
  }
  std::ranges::sort(entries, [](const FolderEntry& a, const FolderEntry& b) {
    return std::tie(b.step, a.path) < std::tie(a.step, b.path);
  });
  return entries;
}

std::vector<fs::path> PublishedIn(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const FolderEntry& entry : ListFolder(folder)) {
    if (entry.state == State::kPublished) paths.push_back(entry.path);
  }
  return paths;
}

fs::path PublishedPath(const fs::path& folder, int64_t step) { return folder / PlainName(step); }

fs::path UnfinishedPath(const fs::path& folder, int64_t step, std::string_view writer) {
  return folder / fmt::format("{}{}{}", PlainName(step), kUnfinished, writer);
}

fs::path SetAside(const fs::path& checkpoint) {
  fs::path aside = checkpoint.string() + std::string(kDamaged);
  for (int copy = 2; Present(aside); ++copy)
    aside = fmt::format("{}{}-{}", checkpoint.string(), kDamaged, copy);
  Rename(checkpoint, aside);
  return aside;
}

void RemoveUnfinished(const fs::path& folder) {
  for (const FolderEntry& entry : ListFolder(folder)) {
    if (entry.state == State::kUnfinished) Remove(entry.path);
  }
}

void RemoveCheckpoint(const fs::path& folder, int64_t step) {
  const fs::path doomed = UnfinishedPath(folder, step, "removal");
  Rename(PublishedPath(folder, step), doomed);
  Remove(doomed);
}

void RefuseRenamedNewest(const fs::path& folder) {
  const std::vector<fs::path> published = PublishedIn(folder);
  const int64_t newest = published.empty() ? -1 : StepOf(published.front());
  for (const fs::path& child : Children(folder)) {
    if (StepOf(child) <= newest || Recognise(child) || !IsCheckpoint(child)) continue;
    throw Error(
        "{} is the folder's newest checkpoint, under another name; copy it to {} to resume from it, or move "
        "it away",
        child.string(), PublishedPath(folder, StepOf(child)).string());
  }
}

void RefuseMegatronFolder(const fs::path& folder) {
  const std::vector<fs::path> children = Children(folder);
  const auto found = std::ranges::find_if(children, IsMegatrons);
  if (found == children.end()) return;
  throw Error(
      "{} holds Megatron-LM's own checkpoints ({}), which cannot be read here. Convert one to a Hugging Face "
      "folder with Megatron's tools, and run `mckpt import` on that, or name it in `checkpoint.init_from`",
      folder.string(), found->filename().string());
}

bool IsCheckpoint(const fs::path& path) {
  return Present(path / kManifestName) || Present(path / ShardName(0));
}

fs::path FindCheckpoint(const fs::path& path) {
  if (Absent(path)) throw Error("{} does not exist", path.string());
  if (IsCheckpoint(path)) return path;
  if (const std::vector<fs::path> published = PublishedIn(path); !published.empty()) return published.front();
  RefuseMegatronFolder(path);
  throw Error("{} is no checkpoint, and holds none", path.string());
}

}  // namespace mplan
