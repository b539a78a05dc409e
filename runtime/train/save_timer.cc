#include "runtime/train/save_timer.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace mplan {
namespace {

constexpr double kLongestBetweenLooks = 60;

double OrForever(double seconds) { return seconds > 0 ? seconds : HUGE_VAL; }

// Infinite without timed saves. A save costs its stall, and a failure half the time between saves. Young's
// formula (1974) makes the sum of the two least.
double SecondsBetweenSaves(const pb::Checkpointing& settings, double stall_seconds) {
  constexpr double kStallUntilMeasured = 1;
  const double stall = stall_seconds > 0 ? stall_seconds : kStallUntilMeasured;
  return std::min(OrForever(settings.minutes() * 60),
                  OrForever(std::sqrt(2 * stall * settings.mtbf_hours() * 3600)));
}

}  // namespace

SaveTimer::SaveTimer(const Resources& run, int64_t step, double first_seconds)
    : run_(run),
      wait_seconds_(
          std::min(SecondsBetweenSaves(run.rank.plan().checkpointing(), 0), OrForever(first_seconds))),
      ever_meets_(
          !run.agreement
               .FirstWord(Topic::kStart, run.rank.index() == 0 && std::isfinite(wait_seconds_) ? "yes" : "")
               .empty()),
      next_look_(step + 1) {}

bool SaveTimer::IsDue(int64_t step, bool is_writing) {
  if (!ever_meets_ || step < next_look_) return false;
  run_.progress.Enter({.activity = "agreeing whether it is time to save", .awaits_others = true});
  const int64_t steps = std::stoll(run_.agreement.FirstWord(
      Topic::kStart, run_.rank.index() == 0 ? std::to_string(StepsToNextLook(is_writing)) : ""));
  run_.progress.Enter({.activity = std::string(kBetweenSteps)});
  stride_ = std::max<int64_t>(steps, 1);
  next_look_ = step + stride_;
  return steps == 0;
}

void SaveTimer::NoteTimedSave(double stall_seconds) {
  const pb::Checkpointing& settings = run_.rank.plan().checkpointing();
  wait_seconds_ = SecondsBetweenSaves(settings, stall_seconds);
  if (run_.reporter == nullptr || settings.mtbf_hours() == 0 || stall_seconds == 0) return;
  if (std::exchange(has_announced_, true)) return;
  run_.reporter->Say(
      fmt::format("saving every {:.4g} s, for a pause of {:.3g} s and a failure every {:g} hours",
                  wait_seconds_, stall_seconds, settings.mtbf_hours()));
}

// 0 if the save is due now.
int64_t SaveTimer::StepsToNextLook(bool is_writing) {
  const Clock::time_point now = Clock::now();
  const double step_seconds =
      Seconds(now - std::exchange(looked_at_, now)).count() / static_cast<double>(stride_);
  // The step that was just enqueued has yet to run.
  const double left = wait_seconds_ - Seconds(now - saved_at_).count() - step_seconds;
  if (left < step_seconds) return is_writing ? 1 : 0;
  // The host runs ahead of the device at first, so the first steps seem short.
  const double steps = std::min(left / 2, kLongestBetweenLooks) / step_seconds;
  return static_cast<int64_t>(std::clamp(steps, 1.0, 2.0 * static_cast<double>(stride_)));
}

}  // namespace mplan
