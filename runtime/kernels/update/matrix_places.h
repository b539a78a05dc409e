#pragma once

#include <cstdint>

#include "runtime/kernels/portable.h"

namespace mplan {

// Where the elements of a batch of whole matrices lie in the operands of an Orthogonalize.
struct MatrixPlaces {
  int64_t count = 0;
  int64_t offset = 0;
  int64_t box_rows = 0;
  int64_t box_cols = 0;
  int64_t row_parts = 1;  // At most one of these two is above 1.
  int64_t col_parts = 1;
  int64_t parts = 1;
  int64_t shards = 1;
  int64_t shard_elements = 0;
  int64_t row_stride = 0;

  MPLAN_PORTABLE int64_t elements() const { return box_rows * box_cols * row_parts * col_parts; }
  MPLAN_PORTABLE int64_t part_stride() const { return shards * row_stride; }
  // A matrix that is not split is in every part.
  MPLAN_PORTABLE int64_t copies() const { return parts / (row_parts * col_parts); }

  // Of an element of a row-major matrix, in its first copy.
  MPLAN_PORTABLE int64_t Of(int64_t matrix, int64_t element) const {
    const int64_t row = element / (box_cols * col_parts);
    const int64_t col = element % (box_cols * col_parts);
    const int64_t part = row / box_rows + col / box_cols;
    const int64_t in_bucket = offset + (matrix * box_rows + row % box_rows) * box_cols + col % box_cols;
    return part * part_stride() + in_bucket / shard_elements * row_stride + in_bucket % shard_elements;
  }
};

}  // namespace mplan
