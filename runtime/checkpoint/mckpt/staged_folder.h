#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace mplan {

// Beside an averaged checkpoint: those that it is the mean of.
inline constexpr std::string_view kAverageName = "average.json";

// A folder that is written beside its target under another name, and removed unless it is published.
// From its making on, SIGINT, SIGTERM and SIGHUP only make ThrowIfInterrupted throw.
class StagedFolder {
 public:
  // Refuses a target that holds anything. With `force`, it may be a file or an earlier import, export or
  // average, unless an input is in it.
  StagedFolder(const std::filesystem::path& target, const std::vector<std::filesystem::path>& inputs,
               bool force);
  ~StagedFolder();
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  const std::filesystem::path& target() const { return target_; }  // Absolute.

  void Publish() const;

 private:
  std::filesystem::path target_;
  std::filesystem::path path_;
  bool replaces_;
};

void ThrowIfInterrupted();
// Ends the process by the signal that interrupted it, if one did, so that a calling script stops too.
void RaiseInterruption();

}  // namespace mplan
