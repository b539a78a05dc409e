// What passes through each of a program's groups.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "schema/plan.pb.h"

namespace mplan {

// All that NCCL chooses an algorithm by.
struct CollectiveShape {
  pb::Collective::Kind kind = pb::Collective::ALL_REDUCE;
  pb::DType dtype = pb::U8;
  int64_t inputs = 0;  // Elements.
  int64_t outputs = 0;
  bool takes_maximum = false;

  auto operator<=>(const CollectiveShape&) const = default;
};

// Of one of its chunks.
CollectiveShape ShapeOf(const pb::Collective& op, pb::DType dtype, int64_t inputs, int64_t outputs);

inline int64_t ChunksOf(const pb::Collective& op) { return op.chunks() > 1 ? op.chunks() : 1; }

// The verifier has proved that a group's members agree on it.
struct Traffic {
  std::set<CollectiveShape> collectives;
  std::set<std::pair<int, bool>> routes;  // Of a pipeline: a peer, and whether this rank sends to it.
  bool dispatches = false;                // Rows to experts and back, with every other member.
  bool uses_peer_memory = false;

  bool Has(pb::Collective::Kind kind) const;
  bool IsAllToAll() const { return dispatches || Has(pb::Collective::ALL_TO_ALL); }
};

// An axis needs a communicator only if it is here.
std::map<pb::Axis, Traffic> TrafficOf(const pb::Plan& plan, const pb::Program& program);

// What a start times in a group, and what `GroupFamily.bus_bytes_per_second` predicts.
struct LinkTest {
  std::optional<pb::Collective::Kind> kind;  // Without one, each member sends to the next.
  int members = 0;

  // What one member sends of a larger operand of `bytes`. Over the time, that is nccl-tests' bus bandwidth.
  double BusBytes(int64_t bytes) const;
};

inline constexpr int64_t kLinkTestBytes = int64_t{256} << 20;

// Each is of a kind that the group uses anyway. The world has none: it only sums a few numbers, and a
// large message would make NCCL connect more.
std::map<pb::Axis, LinkTest> LinkTestsOf(const pb::Plan& plan);

}  // namespace mplan
