// A run's folder of checkpoints. A checkpoint has its plain name, `step-00000500`, only while it is
// whole: it is written and removed under other names.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace mplan {

struct FolderEntry {
  enum class State : uint8_t { kPublished, kDamaged, kUnfinished };

  std::filesystem::path path;
  int64_t step = 0;
  State state = State::kPublished;
};

// Newest first. Names that are not ours are left out, and a folder that does not exist is empty.
std::vector<FolderEntry> ListFolder(const std::filesystem::path& folder);
std::vector<std::filesystem::path> PublishedIn(const std::filesystem::path& folder);

std::filesystem::path PublishedPath(const std::filesystem::path& folder, int64_t step);
// `writer` keeps a dead job's stragglers out of the next job's files.
std::filesystem::path UnfinishedPath(const std::filesystem::path& folder, int64_t step,
                                     std::string_view writer);

// Returns its new name. Nothing ever removes it.
std::filesystem::path SetAside(const std::filesystem::path& checkpoint);
void RemoveUnfinished(const std::filesystem::path& folder);
void RemoveCheckpoint(const std::filesystem::path& folder, int64_t step);

// Throws if a user has renamed a checkpoint that is newer than all published ones.
void RefuseRenamedNewest(const std::filesystem::path& folder);
// Throws, with the way in, if the folder is Megatron-LM's, or one of its checkpoints.
void RefuseMegatronFolder(const std::filesystem::path& folder);

bool IsCheckpoint(const std::filesystem::path& path);
// What a user means by a path: the checkpoint itself, or the newest in a run's folder. Throws if neither.
std::filesystem::path FindCheckpoint(const std::filesystem::path& path);

}  // namespace mplan
