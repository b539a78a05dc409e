#include "runtime/cluster/peer_memory.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "runtime/exec/await.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {

void CheckPeerMemory(const Rank& rank, pb::Axis axis, Device& device, Collectives& collectives) {
  const int64_t members = rank.GroupSize(axis);
  const auto arena_bytes = static_cast<int64_t>(rank.program().arena_bytes());
  const int64_t part = std::min(kMiB, arena_bytes / (2 * members + 1) / kBufferAlignment * kBufferAlignment);
  const int64_t whole = members * part;
  // At the far end, which a mapping that is too short would miss.
  std::byte* const results = collectives.SharedArena() + arena_bytes - 2 * whole;
  const View own = ViewOfBytes(collectives.SharedArena(), part);

  pb::Collective op;
  op.set_kind(pb::Collective::ALL_GATHER);
  op.set_axis(axis);
  const Kernel plain = collectives.Bind(op, own, ViewOfBytes(results, whole));
  op.set_by_copy_engines(true);
  const View share = ViewOfBytes(results + whole + rank.Coordinate(axis) * part, part);
  const Kernel copied = collectives.Bind(op, share, ViewOfBytes(results + whole, whole));

  std::byte* const host = device.AllocateHost(2 * whole);
  std::mt19937 random(rank.index());
  const std::unique_ptr<Fence> done = device.MakeFence();
  // The first round sets the copy engines up, which a graph could not. A run's gathers are all in graphs.
  // The second is needed too. NCCL's flags count the rounds outside graphs, and in a graph a 1 says that a
  // peer is ready: after one round, every later gather would write to peers that still use the memory.
  for (const bool as_graph : {false, false, true}) {
    std::generate_n(host, part, [&random] { return static_cast<std::byte>(random()); });
    for (const View input : {own, share}) device.Copy(input.data, host, part);
    const std::function<void()> gather = device.Sequence({{.kernel = plain}, {.kernel = copied}}, as_graph);
    gather();
    device.Copy(host, results, 2 * whole);
    done->Record();
    Await(*done, &collectives);
    if (std::memcmp(host, host + whole, whole) == 0) continue;
    throw Error(
        "in the {} group, an all-gather through peer memory gives other bytes than NCCL's kernels do; "
        "have the node's NVLink checked, or set `parallel.peer_memory` to false",
        AxisName(axis));
  }
}

}  // namespace mplan
