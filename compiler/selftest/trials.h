// The models and layouts that the self-test trains.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "schema/selftest_suite.h"

namespace mplan {

// Each is KEY=VALUE, as `--set` takes it.
using Settings = std::vector<std::string>;

struct SelftestTrial {
  SelftestPart::Kind kind = SelftestPart::Kind::kLayout;
  std::string_view name;
  int64_t ranks = 1;  // The job must have a multiple of these.
  Settings model;     // All that one rank needs to train the same.
  Settings layout;
  double tolerance = 1e-4;
};

std::vector<SelftestTrial> Trials(int64_t world, int64_t ranks_per_node, bool on_cpus);

}  // namespace mplan
