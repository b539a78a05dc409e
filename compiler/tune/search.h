#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "compiler/config/config.h"
#include "compiler/cost/block_time.h"
#include "compiler/tune/pins.h"

namespace mplan {

// A layout that has been compiled and simulated.
struct Trial {
  std::vector<std::string> overrides;  // On top of the config.
  Spec spec;
  std::string recomputation;
  bool fits = false;  // With the margin.
  int64_t needed_bytes = 0;
  int64_t offloaded_bytes = 0;  // On a node.
  double seconds = 0;
  double tokens_per_second = 0;
  double mfu = 0;
  Breakdown breakdown;
};

Trial TryConfig(const Config& config, const Hardware& hardware);

struct SearchResult {
  std::vector<Trial> best;  // They fit. The fastest comes first.
  int64_t layouts = 0;      // In the families that the config allows, as far as they were looked at.
  int64_t compiled = 0;
  bool timed_out = false;  // Layouts remain that might be faster.
};

struct SearchOptions {
  size_t count = 1;
  bool stop_at_first = false;  // Any layout that fits will do.
  Pins pins;
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  std::function<void(const SearchResult& so_far)> show_progress;
};

// The fastest layout of a config whose model, cluster and global batch are those of `spec`, and then the best
// of the others that were compiled, `count` in all. Unless time runs short, the result does not depend on the
// machine.
SearchResult SearchLayouts(const ConfigSource& source, const Spec& spec, const SearchOptions& options);

}  // namespace mplan
