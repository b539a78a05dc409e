#include "runtime/checkpoint/mckpt/staged_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "runtime/checkpoint/file.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/mckpt/origin.h"
#include "schema/hugging_face/json_text.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

volatile std::sig_atomic_t& Interruption() {
  static volatile std::sig_atomic_t number = 0;
  return number;
}

void CatchSignals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // One that is ignored, as under nohup, stays so.
    if (std::signal(number, [](int caught) { Interruption() = caught; }) == SIG_IGN)
      std::signal(number, SIG_IGN);
  }
}

bool IsMountPoint(const fs::path& folder) {
  struct stat inner{};
  struct stat outer{};
  return stat(folder.c_str(), &inner) == 0 && stat(folder.parent_path().c_str(), &outer) == 0 &&
         inner.st_dev != outer.st_dev;
}

bool HoldsAnything(const fs::path& path) { return exists(path) && !(is_directory(path) && is_empty(path)); }

bool IsWithin(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, canonical(path)).in1 == folder.end();
}

// Any other subfolder may be a run's checkpoint, or a tree of the user's own.
bool IsModelFolder(const fs::path& folder) {
  const fs::path tokenizer = folder / kImportedTokenizer;
  const bool imported = exists(tokenizer / kConfigName);
  const bool has_checkpoint = imported || exists(folder / kAverageName);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const bool expected = (imported && entry.path() == tokenizer) ||
                          (has_checkpoint && entry.path() == PublishedPath(folder, 0));
    if (entry.is_directory() && !expected) return false;
  }
  return has_checkpoint || exists(folder / kConfigName);
}

void CheckReplaceable(const fs::path& target, const fs::path& given, const std::vector<fs::path>& inputs,
                      bool force) {
  const bool holds_input =
      std::ranges::any_of(inputs, [&](const fs::path& input) { return IsWithin(input, target); });
  if (holds_input || (is_directory(target) && !IsModelFolder(target))) {
    throw Error("{} exists already, and holds {}; name a new folder", given.string(),
                holds_input ? "the input" : "something other than one imported, exported or averaged model");
  }
  if (!force)
    throw Error("{} exists already; name a new folder, or replace it with `--force`", given.string());
}

fs::path FreeTarget(const fs::path& given, const std::vector<fs::path>& inputs, bool force) {
  fs::path target = weakly_canonical(absolute(given));
  if (!target.has_filename()) target = target.parent_path();
  if (!exists(target)) {
    if (target.filename().string().starts_with("step-") && !PublishedIn(target.parent_path()).empty()) {
      throw Error("the run in {} would take {} for a damaged checkpoint; name a folder outside it",
                  target.parent_path().string(), given.string());
    }
    return target;
  }
  if (HoldsAnything(target)) CheckReplaceable(target, given, inputs, force);
  if (IsWithin(".", target) || IsMountPoint(target)) {
    throw Error(
        "{} is the working folder or a mount point, and cannot be replaced; name a new folder inside it",
        given.string());
  }
  return target;
}

}  // namespace

StagedFolder::StagedFolder(const fs::path& target, const std::vector<fs::path>& inputs, bool force)
    : target_(FreeTarget(target, inputs, force)), replaces_(force && HoldsAnything(target_)) {
  CatchSignals();
  CreateFolders(target_.parent_path());
  // Another node's process, or a killed one, may have had the same id.
  for (int64_t number = getpid();; ++number) {
    path_ = fmt::format("{}.partial-{}", target_.string(), number);
    if (mkdir(path_.c_str(), 0777) == 0) return;
    if (errno != EEXIST) throw Error("cannot create the folder {}: {}", path_.string(), std::strerror(errno));
  }
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  remove_all(path_, ignored);
}

void StagedFolder::Publish() const {
  SyncFolder(path_);
  ThrowIfInterrupted();
  const fs::path replaced = path_.string() + ".replaced";
  if (replaces_) Rename(target_, replaced);
  Rename(path_, target_);  // It fails if the target has been filled meanwhile.
  if (replaces_) remove_all(replaced);
}

void ThrowIfInterrupted() {
  if (Interruption() != 0) throw Error("interrupted, so nothing was written");
}

void RaiseInterruption() {
  if (Interruption() == 0) return;
  std::signal(Interruption(), SIG_DFL);
  std::raise(Interruption());
}

}  // namespace mplan
