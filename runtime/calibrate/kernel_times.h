// Kernels are timed inside the steps of short models, and not alone. A card's clock follows the power that
// the whole mix of kernels draws, and an op finds its inputs in the cache only after the op that wrote them.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "runtime/device/device.h"
#include "schema/measurement.h"

namespace mplan {

class KernelTimer {
 public:
  struct Outcome {
    double step_seconds = 0;
    double stamped_share = 0;  // What the ops' own stamps add up to, as a share of that.
    std::string refusal;       // Why the plan's times would not be a real run's, and none count.
  };

  // Runs rank 0 of the plan alone. The device keeps the memory that this takes. One that `throttles` gets a
  // second or so of steady load.
  Outcome Run(const pb::Plan& plan, Device& device, bool throttles);

  // Of every kernel in the plans so far.
  std::vector<KernelTime> Times() const;

 private:
  std::map<std::pair<KernelShape, std::string>, std::vector<double>> seconds_;  // By shape and flavour.
};

}  // namespace mplan
