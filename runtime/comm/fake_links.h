// How a rehearsal's stand-ins write their results, and spend the time of the links.
#pragma once

#include <vector>

#include "runtime/comm/gpu_copy.h"
#include "runtime/device/device.h"

namespace mplan {

using Fills = std::vector<Fill>;

// As fast as it can.
Kernel FillKernel(const Fills& fills);

class FakeLinks {
 public:
  explicit FakeLinks(Device& device) : device_(device) {}

  // Both last for `seconds`, unless the fills alone take longer. A CPU sleeps.
  Kernel OnSms(const Fills& fills, double seconds, int sms) const;
  Kernel OnCopyEngine(double seconds);

 private:
  double SecondsOf(const Kernel& kernel) const;

  Device& device_;
  // No kernel can pass the time without an SM, so copies to the host do, whose rate is measured.
  Fill pace_;
  double start_seconds_ = 0;
  double seconds_per_byte_ = 0;
};

}  // namespace mplan
