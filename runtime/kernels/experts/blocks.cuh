// Finding the group that a block of rows belongs to, with the numbers of schema/fp8_blocks.h.
#pragma once

#include "runtime/kernels/cuda/warp.cuh"
#include "runtime/kernels/experts/row_groups.h"
#include "schema/fp8_blocks.h"

namespace mplan::gpu {

// It is unused if `row` is not before `end`.
struct BlockOfRows {
  int group;
  int row;
  int first;  // The group's rows.
  int end;
};

// Of the blocks that may be in use, unused ones included. Without offsets, all `rows` are one group.
template <int kBlockRows>
__device__ int CountBlocks(const RowGroups& groups, int rows) {
  if (groups.offsets == nullptr) return (rows + kBlockRows - 1) / kBlockRows;
  return FirstBlockOf(groups.count, groups.offsets[groups.count], kBlockRows);
}

// The whole warp calls it, and narrows the search to a 32nd with each load.
template <int kBlockRows>
__device__ BlockOfRows FindBlock(const RowGroups& groups, int rows, int block) {
  if (groups.offsets == nullptr) return {0, block * kBlockRows, 0, rows};
  const auto first_block = [&](int group) {
    return static_cast<int>(FirstBlockOf(group, groups.offsets[group], kBlockRows));
  };
  int group = 0;
  for (int span = groups.count; span > 1;) {
    const int stride = (span + kWarp - 1) / kWarp;
    const bool is_before = Lane() * stride < span && first_block(group + Lane() * stride) <= block;
    const int passed = (__popc(__ballot_sync(~0U, is_before)) - 1) * stride;
    group += passed;
    span = min(stride, span - passed);
  }
  const int first = groups.offsets[group];
  return {group, first + (block - first_block(group)) * kBlockRows, first, groups.offsets[group + 1]};
}

}  // namespace mplan::gpu
