#pragma once

#include <string>
#include <vector>

#include "compiler/config/config.h"
#include "compiler/cost/block_time.h"

namespace mplan {

// A layout that has been compiled and simulated.
struct Trial {
  std::vector<std::string> overrides;  // On top of the config.
  Spec spec;
  std::string recomputation;
  bool fits = false;  // With the margin.
  int64_t needed_bytes = 0;
  double seconds = 0;
  double tokens_per_second = 0;
  double mfu = 0;
  Breakdown breakdown;
};

Trial TryConfig(const Config& config, const Hardware& hardware);

struct SearchResult {
  std::vector<Trial> best;  // They fit. The fastest comes first.
  int64_t layouts = 0;      // In the families that the config allows.
  int64_t compiled = 0;
};

// The fastest layout of a config whose model, cluster and global batch are those of `spec`, and then the best
// of the others that were compiled, `count` in all. With `stop_at_first`, any that fit. The result does not
// depend on the number of cores.
SearchResult SearchLayouts(const ConfigSource& source, const Spec& spec, size_t count,
                           bool stop_at_first = false);

}  // namespace mplan
