// Where the tiles of main_loop.cuh are, and which boxes of the operands each step reads.
#pragma once

#include "runtime/kernels/experts/blocks.cuh"
#include "runtime/kernels/linear/sm90/main_loop.cuh"

namespace mplan::gpu::sm90 {

// Whether an operand's rows run along the sum (K), or across it (MN).
using cute::SM90::GMMA::Major;

inline int StepsOver(int64_t bytes) { return static_cast<int>(CeilDiv(bytes, kRowBytes)); }

// A row of the result for each row of a, with a matrix of b for each group of them. With `kGated`, b has the
// gates and then the values that they multiply, and each half of a tile takes the same columns of one.
template <Major kMajorB, bool kGated = false>
struct RowWalk {
  static constexpr bool kSumsOverRows = false;
  static constexpr int kCols = kGated ? kTileCols / 2 : kTileCols;

  RowWalk(const RowGroups& row_groups, int64_t result_rows, int64_t result_cols, int64_t bytes_of_a_row)
      : groups(row_groups),
        rows(static_cast<int>(result_rows)),
        cols(static_cast<int>(result_cols)),
        across(static_cast<int>(CeilDiv(result_cols, kCols))),
        steps(StepsOver(bytes_of_a_row)) {}

  int64_t MostDown() const { return CeilDiv(rows, kClusterRows) + groups.count - 1; }
  __device__ int Down() const { return CountBlocks<kClusterRows>(groups, rows); }

  __device__ Tile Locate(int down, int col) const {
    const BlockOfRows block = FindBlock<kClusterRows>(groups, rows, down);
    return {.group = block.group,
            .row = block.row,
            .row_end = block.end,
            .col = col * kCols,
            .steps = block.row < block.end ? steps : 0};
  }

  __device__ Box OfA(const Tile& /*tile*/, int step, int row) const { return {step * kRowBytes, row, 0}; }

  __device__ Box OfB(const Tile& tile, int step, int box) const {
    const int col = tile.col + (kGated ? box % 2 * kBox + box / 2 * cols : box * kBox);
    return kMajorB == Major::K ? Box{step * kRowBytes, col, tile.group}
                               : Box{2 * col, step * kBox, tile.group};
  }

  RowGroups groups;
  int rows, cols, across, steps;
};

// A result for each group, summed over its rows. 16-bit operands have those as their rows, and FP8 ones are
// transposed and padded.
//
// A 16-bit operand's map has a matrix that starts at every row. A group's boxes end with its last row, so the
// first reaches above that matrix and gets zeros, and no box sees a row of another group.
template <bool kInFp8>
struct SumWalk {
  static constexpr bool kSumsOverRows = true;
  static constexpr int kStepRows = kInFp8 ? kRowBytes : kBox;

  SumWalk(const RowGroups& row_groups, int64_t summed_rows, int64_t result_rows, int64_t result_cols,
          bool accumulate)
      : groups(row_groups),
        depth(static_cast<int>(summed_rows)),
        rows(static_cast<int>(result_rows)),
        down_each(static_cast<int>(CeilDiv(result_rows, kClusterRows))),
        across(static_cast<int>(CeilDiv(result_cols, kTileCols))),
        least_steps(accumulate ? 0 : 1) {}

  static Stack StackOf(const Matrix& operand) {
    return {operand.data, 2 * operand.cols, operand.rows, operand.rows, 2 * operand.cols};
  }

  int64_t MostDown() const { return int64_t{groups.count} * down_each; }
  __device__ int Down() const { return groups.count * down_each; }

  __device__ Tile Locate(int down, int col) const {
    const int group = down / down_each;
    const int first = groups.offsets != nullptr ? groups.offsets[group] : 0;
    const int count = groups.offsets != nullptr ? groups.offsets[group + 1] - first : depth;
    return {.group = group,
            .row = down % down_each * kClusterRows,
            .row_end = rows,
            .col = col * kTileCols,
            .steps = max((count + kStepRows - 1) / kStepRows, least_steps),
            .first = kInFp8 ? static_cast<int>(FirstBlockOf(group, first)) : first,
            .count = count};
  }

  __device__ Box OfA(const Tile& tile, int step, int row) const {
    if (kInFp8) return {(tile.first + step) * kRowBytes, row, 0};
    return {2 * row, tile.count - (tile.steps - step) * kBox, tile.first};
  }

  __device__ Box OfB(const Tile& tile, int step, int box) const {
    return OfA(tile, step, tile.col + box * kBox);
  }

  RowGroups groups;
  int depth, rows, down_each, across, least_steps;
};

}  // namespace mplan::gpu::sm90
