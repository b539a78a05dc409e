#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/launch/heartbeat_link.h"
#include "runtime/telemetry/straggler.h"

namespace mplan {

// What a rank took, in the few steps up to `step`, for work that all ranks of its program do alike.
struct ComputeTime {
  int64_t step = 0;
  int64_t program = 0;
  int64_t ranks = 0;  // Of that program.
  int64_t nanoseconds = 0;

  ControlMessage AsMessage() const;
  static ComputeTime From(const ControlMessage& message);
};

ControlMessage AsMessage(const Straggler& straggler);
Straggler StragglerIn(const ControlMessage& message);

// Rank 0 compares the ranks' times as they arrive.
class StragglerFinder {
 public:
  // Returns those to name now. `rank` has no slowdown yet.
  std::vector<Straggler> Add(const Straggler& rank, const ComputeTime& time, Seconds now);

 private:
  struct Past {
    std::optional<Seconds> slow_since;
    std::optional<int64_t> named_at;
  };

  // By step and program, until all its ranks have told.
  std::map<std::pair<int64_t, int64_t>, std::vector<std::pair<Straggler, int64_t>>> times_;
  std::map<int, Past> pasts_;  // By rank.
};

}  // namespace mplan
