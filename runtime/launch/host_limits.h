// What Linux lets a rank use of its node. Each function reads /proc and /sys below `root`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "schema/plan.pb.h"

namespace mplan {

// The lowest limit of this process's control group and those above it.
std::optional<int64_t> MemoryLimit(const std::filesystem::path& root);

// The ranks of one node, which share its limit.
struct NodeRanks {
  int first = 0;
  int count = 1;
  bool on_gpus = false;
};

// Throws if what the ranks certainly hold is over the limit. Where only the estimate is, the node of rank 0
// gets a warning to print.
std::string CheckMemoryLimit(const pb::Plan& plan, NodeRanks ranks, const std::filesystem::path& root);

using Cpus = std::set<int>;

// Those of the `allowed` CPUs that lie beside GPU `ordinal`, or all of them if the machine does not tell.
// Nothing if they are too few for the ranks whose GPUs are there. `gpus` has the PCI address of each rank's.
std::optional<Cpus> CpusBesideGpu(const std::vector<std::string>& gpus, int ordinal, const Cpus& allowed,
                                  const std::filesystem::path& root);

Cpus AllowedCpus();
// Binds all threads of this process, and so those that they start.
void BindToCpus(const Cpus& cpus);

}  // namespace mplan
