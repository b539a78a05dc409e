#include "runtime/train/handover.h"

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "runtime/train/disk_room.h"
#include "runtime/train/model_state.h"
#include "runtime/train/saver.h"
#include "support/error.h"

namespace mplan {
namespace {

[[noreturn]] void Refuse(const std::string& cause) {
  throw Error(
      "without `checkpoint.dir`, the state reaches the next phase through the working folder, {}, and {}; "
      "set that key, or start from a folder that all nodes can write",
      std::filesystem::current_path().string(), cause);
}

}  // namespace

void Handover::MakeFolder(const Resources& run) {
  is_owner_ = run.rank.index() == 0;
  std::string name = is_owner_ ? std::filesystem::current_path() / ".mrun-handover-XXXXXX" : "";
  if (is_owner_ && mkdtemp(name.data()) == nullptr)
    Refuse("that cannot be written: " + std::generic_category().message(errno));
  path_ = run.agreement.FirstWord(Topic::kStart, name);
  std::error_code ignored;
  if (!run.agreement.FirstWord(Topic::kStart, is_directory(path_, ignored) ? "" : "unseen").empty())
    Refuse("not all ranks see the same one");
}

void Handover::Check(const Resources& run) {
  MakeFolder(run);
  if (is_owner_) RequireRoomForOne(run.rank.plan(), path_);
  Remove();
}

void Handover::Write(const Resources& run, Manifest manifest) {
  run.progress.Enter({.activity = "writing its state for the next phase"});
  MakeFolder(run);
  const Snapshot snapshot(run.rank, run.device, run.executor);
  snapshot.EnqueueCopies();
  run.device.Synchronize();
  snapshot.Write(path_ / ShardName(run.rank.index()));
  run.agreement.FirstWord(Topic::kStart, "");
  if (is_owner_) CompleteCheckpoint(run.rank.plan(), std::move(manifest), path_);
}

void Handover::Remove() {
  std::error_code ignored;
  if (is_owner_ && !path_.empty()) remove_all(path_, ignored);
  path_.clear();
}

}  // namespace mplan
