#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "schema/rank.h"

namespace mplan {

// A run of a bucket's elements that all belong to one parameter. They are elements
// [first, first + count) of a row-major box that is `box_cols` wide.
struct Segment {
  int parameter = 0;
  int64_t offset = 0;  // From the start of the bucket, or of the shard.
  int64_t first = 0;
  int64_t count = 0;
  int64_t box_row = 0;  // The box's corner in the parameter.
  int64_t box_col = 0;
  int64_t box_cols = 0;

  // The place in the whole, row-major parameter of the segment's i-th element.
  int64_t LogicalIndex(int64_t i, int64_t parameter_cols) const {
    return (box_row + (first + i) / box_cols) * parameter_cols + box_col + (first + i) % box_cols;
  }
};

// What a rank holds in a bucket, or in its optimizer shard of it. Padding is left out.
std::vector<Segment> Segments(const Rank& rank, const pb::Bucket& bucket, bool shard_only);

int64_t CountParameters(const pb::Plan& plan);

// Visits each parameter once, with a bucket that holds it. All that hold the same one keep its state alike.
void ForEachHeldParameter(
    const pb::Plan& plan,
    const std::function<void(const pb::Parameter&, const pb::Program&, const pb::Bucket&)>& visit);

// Elements [first, second) of its optimizer shard of a bucket, which are the rank's to save.
std::pair<int64_t, int64_t> SavedRange(const Rank& rank, const pb::Bucket& bucket);

// The master weights and the optimizer's state.
int64_t SavedBytesPerElement(const pb::Program& program, const pb::Bucket& bucket);
int64_t CheckpointBytes(const pb::Plan& plan);
// The most of them that a rank saves, all of which wait in its host memory while they are written.
int64_t SnapshotBytes(const pb::Plan& plan);

}  // namespace mplan
