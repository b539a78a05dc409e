#pragma once

#include <filesystem>

#include "runtime/checkpoint/manifest.h"
#include "runtime/train/resources.h"

namespace mplan {

// Carries the state from one phase to the next in a run that saves nothing. It is a checkpoint in the working
// folder, which is removed once it has been read. All ranks make the same calls.
class Handover {
 public:
  Handover() = default;
  Handover(const Handover&) = delete;
  Handover& operator=(const Handover&) = delete;
  ~Handover() { Remove(); }

  // Before the first step. Throws unless the ranks share a folder that has room.
  void Check(const Resources& run);
  // The device must be idle.
  void Write(const Resources& run, Manifest manifest);
  void Remove();

  // Empty if nothing waits to be read.
  const std::filesystem::path& path() const { return path_; }

 private:
  void MakeFolder(const Resources& run);

  std::filesystem::path path_;
  bool is_owner_ = false;
};

}  // namespace mplan
