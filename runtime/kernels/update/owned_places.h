#pragma once

#include "runtime/kernels/update/matrix_places.h"
#include "schema/owned_matrices.h"

namespace mplan {

// `rows` and `cols` are those of the op's operands.
inline MatrixPlaces PlacesOf(const pb::Orthogonalize& op, const pb::OwnedMatrices& matrices, int64_t rows,
                             int64_t cols) {
  const int64_t parts = op.parts();
  return {.count = static_cast<int64_t>(matrices.count()),
          .offset = static_cast<int64_t>(matrices.offset()),
          .box_rows = static_cast<int64_t>(matrices.rows()),
          .box_cols = static_cast<int64_t>(matrices.cols()),
          .row_parts = matrices.split() == pb::OwnedMatrices::ROWS ? parts : 1,
          .col_parts = matrices.split() == pb::OwnedMatrices::COLUMNS ? parts : 1,
          .parts = parts,
          .shards = rows / parts,
          .shard_elements = static_cast<int64_t>(matrices.shard_elements()),
          .row_stride = cols};
}

}  // namespace mplan
