// What the ranks find at a start, and what rank 0 makes of it.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "schema/plan.pb.h"

namespace mplan {

enum class PeerMemory : uint8_t { kUnused, kChecked, kUnavailable };

struct GroupFinding {
  std::string network;          // Empty where the family stays within nodes.
  double bytes_per_second = 0;  // Zero if it was not timed.
  int64_t held_bytes = 0;       // By NCCL's count. Zero if there is none.
  int64_t allowed_bytes = 0;
  PeerMemory peer_memory = PeerMemory::kUnused;
};

struct RankFindings {
  std::string node;
  std::map<pb::Axis, GroupFinding> groups;
  int64_t used_bytes = 0;  // Of a GPU of its own, once it is connected. This has the network's buffers too.

  std::string Encode() const;
  static RankFindings Decode(const std::string& text);
};

struct ClusterReport {
  std::string text;  // Whole lines, for the summary.
  std::vector<std::string> warnings;
};

// `ranks` is in their order. Only GPUs of the ranks' own are held to the profile's bandwidth.
ClusterReport ReportOn(const pb::Plan& plan, std::span<const RankFindings> ranks, bool has_own_gpus);

}  // namespace mplan
