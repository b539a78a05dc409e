#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace mplan {

// Shows progress on standard error: a bar on a terminal, and otherwise a line now and then.
class ProgressBar {
 public:
  // The total is unknown when an input is a pipe.
  ProgressBar(std::string_view activity, std::optional<int64_t> total_bytes);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void Advance(int64_t bytes, int64_t tokens);

 private:
  using Clock = std::chrono::steady_clock;

  double Share() const;
  std::string Figures(double seconds) const;

  std::string activity_;
  std::optional<int64_t> total_bytes_;
  bool terminal_;
  Clock::time_point start_ = Clock::now();
  double next_report_;  // In seconds from the start.
  int64_t bytes_ = 0;
  int64_t tokens_ = 0;
};

}  // namespace mplan
