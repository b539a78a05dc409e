#include "runtime/train/disk_room.h"

#include <algorithm>
#include <optional>

#include "schema/segments.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

// Nothing where the file system does not tell.
std::optional<int64_t> FreeBytes(const fs::path& folder) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  if (error || space.capacity == 0) return std::nullopt;
  return static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));
}

// With the shards' headers and the manifest, which count in a small model.
int64_t BytesOfOne(const pb::Plan& plan) {
  constexpr int64_t kBytesPerParameter = 512;
  constexpr int64_t kBytesPerFile = 4096;
  return CheckpointBytes(plan) + plan.parameters_size() * kBytesPerParameter +
         (WorldSize(plan) + 1) * kBytesPerFile;
}

int64_t MultiplesAfter(int64_t step, int64_t last_step, uint64_t interval) {
  return interval == 0 ? 0
                       : last_step / static_cast<int64_t>(interval) - step / static_cast<int64_t>(interval);
}

}  // namespace

void RequireRoomForRun(const pb::Plan& plan, const fs::path& folder, int64_t step, int64_t last_step,
                       int64_t passing) {
  const std::optional<int64_t> free = FreeBytes(folder);
  if (!free) return;
  const pb::Checkpointing& settings = plan.checkpointing();
  const int64_t bytes = BytesOfOne(plan);
  const int64_t before_last = MultiplesAfter(step, last_step - 1, settings.interval());
  const int64_t timed = settings.minutes() > 0 || settings.mtbf_hours() > 0 ? 1 : 0;
  const int64_t held = std::min<int64_t>(settings.keep() + timed, passing + before_last + timed);
  const int64_t needed = std::max<int64_t>(held - passing, 0) + 1;
  if (needed > *free / bytes) {
    throw Error(
        "{} has {} free, and the run's saves need {} more, for {} of {} each: an old one is removed only "
        "when "
        "a new one is whole; make room, lower `checkpoint.keep`, or choose another `checkpoint.dir`",
        folder.string(), FormatBytes(*free), FormatBytes(needed * bytes),
        needed == 1 ? "a checkpoint" : fmt::format("{} checkpoints", needed), FormatBytes(bytes));
  }
  const int64_t lasting =
      MultiplesAfter(step, last_step - 1, settings.keep_every()) + (settings.keep() == 0 ? before_last : 0);
  if (needed + lasting > *free / bytes) {
    fmt::print(
        stderr,
        "mrun: warning: {} has room for {} of the {} checkpoints that are to stay for good; the run stops "
        "when the next would not fit, unless some are moved away\n",
        folder.string(), FormatCount(*free / bytes - needed), FormatCount(lasting));
  }
}

void RequireRoomForOne(const pb::Plan& plan, const fs::path& folder) {
  if (const std::optional<int64_t> free = FreeBytes(folder); free && *free < BytesOfOne(plan)) {
    throw Error("{} has {} free, and the next checkpoint needs {}; make room, and start the run again",
                folder.string(), FormatBytes(*free), FormatBytes(BytesOfOne(plan)));
  }
}

}  // namespace mplan
