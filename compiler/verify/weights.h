#pragma once

#include <cstdint>
#include <unordered_set>
#include <vector>

#include "compiler/verify/accesses.h"

namespace mplan {

// Follows each bucket's weights through a schedule: they are gathered before they are used, and
// then nothing but the bucket's own update changes them or their optimizer state.
//
// Within a schedule, a bucket's state only moves on: sharded, whole, updated. A fully sharded bucket is
// never whole. Only its gathers read it, and `Dataflow` follows their copies.
class Weights {
 public:
  explicit Weights(const Rank& rank);

  void BeginSchedule();
  void Run(const ResolvedOp& op);

 private:
  enum class State : uint8_t { kSharded, kWhole, kUpdated };

  bool Gathers(const ResolvedOp& op, const pb::Bucket& bucket) const;
  bool Updates(const ResolvedOp& op, const pb::Bucket& bucket) const;

  void FollowCast(const Access& access);

  const Rank& rank_;
  std::vector<int> bucket_of_buffer_;         // -1 for the other buffers.
  std::vector<State> states_;                 // By bucket.
  std::unordered_set<uint32_t> fresh_casts_;  // The buffers of FP8 weights that this schedule has written.
};

}  // namespace mplan
