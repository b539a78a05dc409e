// The norms of each layer's gradients, weights and update.
#pragma once

#include <optional>

#include "compiler/passes/state/buckets.h"

namespace mplan {

// Nothing unless the config asks for them.
std::optional<Metric> DeclareLayerSquares(Module& module);

// Comes just before the bucket's update.
void MeasureUpdate(Builder& b, const BucketContents& contents, const pb::Bucket& bucket,
                   const BucketShard& shard, TensorId sums);

}  // namespace mplan
