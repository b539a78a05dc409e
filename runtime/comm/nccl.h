#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/comm/collectives.h"
#include "schema/traffic.h"

namespace mplan {

// What NCCL says of the network that it chose for a communicator.
struct NetworkChoice {
  std::string name;                  // "IB", "Socket" or a plugin's. Empty if it has not said.
  std::vector<std::string> remarks;  // On those that it tried first.
};

// Collectives on GPUs. All members of a group open it and warm it up before anything is bound to it.
class Nccl : public Collectives {
 public:
  virtual NetworkChoice Open(pb::Axis axis, const pb::NcclSettings& settings) = 0;
  // NCCL connects an algorithm or a peer at its first use. Using each now does that outside any graph, and
  // takes far less memory than NCCL_RUNTIME_CONNECT=0, which connects them all.
  virtual void WarmUp(pb::Axis axis, const Traffic& traffic) = 0;

  // Allocates the SharedArena, and has the group's members map each other's. Where they cannot, there is
  // none, and NCCL's kernels run what the plan gives to copy engines.
  virtual void ShareArena(pb::Axis axis, const pb::NcclSettings& settings) = 0;

  // By NCCL's own count, which leaves out the network's buffers. An older NCCL has none.
  virtual std::optional<int64_t> HeldBytes(pb::Axis axis) const = 0;

  // Zeros in GPU memory that is given back, unlike the device's. It comes before the arena.
  virtual std::shared_ptr<std::byte> Borrow(int64_t bytes) = 0;
};

// Sets NCCL's variables, so it must run before any thread starts.
void PrepareNccl(const pb::Plan& plan, int rank, bool share_gpu);

std::unique_ptr<Nccl> MakeNccl(const Rank& rank, Store& store, Device& device);

}  // namespace mplan
