// Connects a rank's groups, and checks that the cluster is the one that the plan was made for.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "runtime/cluster/report.h"
#include "runtime/comm/nccl.h"
#include "runtime/exec/progress.h"
#include "runtime/launch/agreement.h"

namespace mplan {

struct Joining {
  const Rank& rank;
  Device& device;
  Agreement& agreement;
  Progress& progress;
  bool shares_gpu = false;
  bool trains = true;                // Only then are its links timed, and its arena shared.
  std::filesystem::path root = "/";  // Of sys/ and dev/.
};

// Every rank calls one of these. The first opens the communicators.
RankFindings ConnectAndCheck(const Joining& joining, Nccl& nccl);
RankFindings CheckOnCpu(const Joining& joining, Collectives& gloo);

// Every rank calls it. Rank 0 prints the warnings, and only it gets the lines for the summary.
std::string GatherReport(const Joining& joining, Store& store, const RankFindings& own, bool has_own_gpus);

}  // namespace mplan
