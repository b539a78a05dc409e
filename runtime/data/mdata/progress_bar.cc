#include "runtime/data/mdata/progress_bar.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "runtime/telemetry/terminal.h"
#include "support/units.h"

namespace mplan {
namespace {

constexpr double kRedrawSeconds = 0.2;
// Lines come at doubling intervals, between these two.
constexpr double kFirstLineSeconds = 2;
constexpr double kLongestSilenceSeconds = 60;
constexpr int kBarCells = 16;

}  // namespace

ProgressBar::ProgressBar(std::string_view activity, std::optional<int64_t> total_bytes)
    : activity_(activity),
      total_bytes_(total_bytes),
      terminal_(CanRedraw(STDERR_FILENO)),
      next_report_(terminal_ ? 0 : kFirstLineSeconds) {}

ProgressBar::~ProgressBar() {
  if (terminal_) std::fputs("\033[K", stderr);
}

double ProgressBar::Share() const {
  return std::min(1.0,
                  static_cast<double>(bytes_) / static_cast<double>(std::max<int64_t>(*total_bytes_, 1)));
}

std::string ProgressBar::Figures(double seconds) const {
  std::string counts = fmt::format("{} tokens, {:.2f}M/s", FormatCount(tokens_), tokens_ / seconds / 1e6);
  if (!total_bytes_ || bytes_ == 0) return counts;
  const auto left = static_cast<int64_t>(seconds * (1 - Share()) / Share());
  return fmt::format("{}%, {}, {}:{:02}:{:02} left", static_cast<int>(100 * Share()), counts, left / 3600,
                     left / 60 % 60, left % 60);
}

void ProgressBar::Advance(int64_t bytes, int64_t tokens) {
  bytes_ += bytes;
  tokens_ += tokens;
  const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
  if (seconds <= next_report_) return;
  next_report_ = seconds + (terminal_ ? kRedrawSeconds : std::min(seconds, kLongestSilenceSeconds));
  std::string line = Figures(seconds);
  if (terminal_) {
    if (total_bytes_) {
      line = fmt::format("[{:<{}}] {}", std::string(static_cast<size_t>(Share() * kBarCells), '#'), kBarCells,
                         line);
    }
    // The cursor goes back, so that a warning overwrites the bar and does not follow it.
    line = line.substr(0, UsableWidth(STDERR_FILENO)) + "\033[K\r";
  } else {
    line = activity_ + ": " + line + "\n";
  }
  std::fputs(line.c_str(), stderr);
}

}  // namespace mplan
