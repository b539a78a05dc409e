#pragma once

#include <deque>
#include <optional>

#include "runtime/data/samples/samples.h"
#include "runtime/telemetry/telemetry.h"

namespace mplan {

// Finds the steps whose loss jumps far above the recent ones', and those that were skipped for their
// gradient.
class SpikeFinder {
 public:
  // Takes each step that ran. Of several high losses in a row, only the first is a spike.
  std::optional<Spike> Add(const StepRecord& record, const Samples& samples);

 private:
  // The recent steps' median, if `loss` is far above it.
  std::optional<double> UsualBelow(double loss) const;

  std::deque<double> losses_;
  bool is_high_ = false;
};

}  // namespace mplan
