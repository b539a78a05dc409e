#include "runtime/train/time_account.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "runtime/launch/faults.h"
#include "runtime/telemetry/wording.h"
#include "runtime/train/deadline.h"

namespace mplan {
namespace {

std::string FormatTime(double seconds) {
  return seconds < 10 ? fmt::format("{:.1f}s", seconds) : FormatDuration(seconds);
}

}  // namespace

void TimeAccount::Open() {
  const char* path = std::getenv(kProgressFileVariable);
  if (path == nullptr) return;
  file_.open(path, std::ios::in | std::ios::out);
  int64_t saved = 0;
  int64_t reached = 0;
  double noted_at = 0;
  file_ >> saved >> reached >> furthest_ >> noted_at;
  for (double& seconds : seconds_) file_ >> seconds;
  if (file_) {
    // The wait for the fault to be noticed is part of it.
    SecondsOf(Use::kRestarts) += std::max(UnixTime() - noted_at, 0.0);
    use_ = Use::kRestarts;
    entered_at_ = Clock::now();
    furthest_ = std::max(furthest_, reached);
  }
  file_.clear();
  NoteProgress(saved, reached);
}

void TimeAccount::Enter(Use use) {
  const Clock::time_point now = Clock::now();
  SecondsOf(std::exchange(use_, use)) +=
      std::chrono::duration<double>(now - std::exchange(entered_at_, now)).count();
}

// One write of a fixed length, so that a kill leaves a whole line.
void TimeAccount::NoteProgress(int64_t saved, int64_t reached) {
  if (!file_.is_open()) return;
  Enter(use_);
  file_.seekp(0) << fmt::format("{:19} {:19} {:19} {:19.3f} {:19.6f}\n", saved, reached, furthest_,
                                UnixTime(), fmt::join(seconds_, " "))
                 << std::flush;
}

std::string TimeAccount::Describe() {
  static constexpr std::array kNames = {"training", "evaluation",     "start-up",
                                        "saving",   "repeated steps", "restarts"};
  Enter(use_);
  const double total = std::accumulate(seconds_.begin(), seconds_.end(), 0.0);
  std::string text =
      fmt::format("useful time {:.1f}% of {}", 100 * SecondsOf(Use::kTraining) / total, FormatTime(total));
  for (size_t use = 0; use < seconds_.size(); ++use) {
    if (seconds_.at(use) > 0) text += fmt::format(" | {} {}", kNames.at(use), FormatTime(seconds_.at(use)));
  }
  return text;
}

}  // namespace mplan
