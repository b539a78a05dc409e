#include "runtime/comm/variables.h"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "schema/rank.h"

namespace mplan {
namespace {

// The first that lets the ranks of one machine share a GPU.
constexpr int kSharingVersion = 23003;

}  // namespace

void RestoreGpuQueues(bool speaks) {
  constexpr const char* kName = "CUDA_DEVICE_MAX_CONNECTIONS";
  constexpr const char* kMostQueues = "32";
  const char* queues = std::getenv(kName);
  const bool is_single = queues != nullptr && std::string_view(queues) == "1";
  setenv(kName, kMostQueues, /*replace=*/is_single ? 1 : 0);
  if (!is_single || !speaks) return;
  fmt::print("ignoring {}=1, which would keep communication from overlapping\n", kName);
  std::fflush(stdout);
}

void SetNcclVariables(const pb::Plan& plan, int rank, bool share_gpu, int version) {
  // Registering a graph's buffers would map parts of the arena into peers while the graph is
  // captured, at a cost in memory that no plan states.
  setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
  // The others may sum in another order from run to run.
  if (plan.training().deterministic()) setenv("NCCL_ALGO", "Ring", /*replace=*/0);
  if (!share_gpu) return;
  // NCCL takes each of the plan's nodes for a machine. For an older one, each rank must be a machine.
  const int machine =
      version < kSharingVersion ? rank : rank / static_cast<int>(plan.placement().gpus_per_node());
  setenv("NCCL_HOSTID", fmt::format("mrun-node-{}", machine).c_str(), /*replace=*/1);
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", /*replace=*/1);
  setenv("NCCL_NET", "Socket", /*replace=*/1);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*replace=*/1);
}

bool SpansNodes(const pb::Plan& plan) {
  return WorldSize(plan) > static_cast<int>(plan.placement().gpus_per_node());
}

}  // namespace mplan
