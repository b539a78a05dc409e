// What a node's ranks take of its host memory. A job script asks for it, and mrun checks that it has it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "schema/plan.pb.h"

namespace mplan {

// What is offloaded, on the rank that has most.
int64_t HostArenaBytes(const pb::Plan& plan);

// What `count` ranks from `first` on certainly hold: their shares of a checkpoint, their host arenas,
// and on the CPU their other arenas too.
int64_t HeldHostBytes(const pb::Plan& plan, int first, int count, bool on_gpus);

// What any node's ranks may take at once.
struct HostEstimate {
  int64_t arenas = 0;
  int64_t checkpoint = 0;
  int64_t capture = 0;
  int64_t libraries = 0;
  int64_t sample_order = 0;

  int64_t Total() const { return arenas + checkpoint + capture + libraries + sample_order; }
  std::string Describe() const;  // "96.4 GiB for a checkpoint, 32.0 GiB for libraries"
};

// Expands the variables in a data path. It returns nothing where it cannot.
using PathExpander = std::function<std::filesystem::path(const std::string&)>;

HostEstimate EstimateHostMemory(const pb::Plan& plan, int ranks, bool on_gpus, const PathExpander& expand);

}  // namespace mplan
