// For an optimizer that needs whole matrices. Its state is sharded by element, as any other's. In a round,
// all-to-alls bring each matrix of some buckets to one rank, its owner, and the result back to the shards.
#pragma once

#include <vector>

#include "compiler/passes/state/buckets.h"

namespace mplan {

// Buckets that are updated together.
using Round = std::vector<size_t>;

// Each bucket that is not frozen, once. Those that need no owners have a round each.
std::vector<Round> UpdateRounds(const Module& module, const std::vector<BucketContents>& contents,
                                const std::vector<pb::Bucket>& buckets);

// Takes and gives the rank's shard of each of the round's buckets.
std::vector<TensorId> OrthogonalizeOnOwners(Builder& b, const Round& round,
                                            const std::vector<BucketContents>& contents,
                                            const std::vector<pb::Bucket>& buckets,
                                            const std::vector<TensorId>& directions);

}  // namespace mplan
