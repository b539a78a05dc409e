// What the compiler, the op's check and both kernels of Orthogonalize work out from its lists.
#pragma once

#include <algorithm>
#include <cstdint>

#include "schema/ops.pb.h"
#include "schema/rank.h"
#include "schema/workspace.h"

namespace mplan {

// No more like matrices are multiplied as one batch.
inline constexpr int64_t kMostOwnedMatrices = 4096;

// The least that a matrix is divided by, as in PyTorch.
inline constexpr float kLeastMuonNorm = 1e-7F;

// Of a whole matrix.
struct MatrixSides {
  int64_t rows = 0;
  int64_t cols = 0;

  int64_t elements() const { return rows * cols; }
  int64_t shorter() const { return std::min(rows, cols); }
  // Of one step: the Gram matrix, its square, and the product with X.
  double StepFlops() const {
    const auto side = static_cast<double>(shorter());
    return 2 * side * (2 * static_cast<double>(elements()) + side * side);
  }
};

inline MatrixSides SidesOf(const pb::OwnedMatrices& matrices, int64_t parts) {
  const auto along = [&](pb::OwnedMatrices::Split split) { return matrices.split() == split ? parts : 1; };
  return {.rows = static_cast<int64_t>(matrices.rows()) * along(pb::OwnedMatrices::ROWS),
          .cols = static_cast<int64_t>(matrices.cols()) * along(pb::OwnedMatrices::COLUMNS)};
}

inline bool Owns(const Rank& rank, const pb::Orthogonalize& op, const pb::OwnedMatrices& matrices) {
  int64_t number = 0;
  for (const int axis : op.axes())
    number =
        number * rank.GroupSize(static_cast<pb::Axis>(axis)) + rank.Coordinate(static_cast<pb::Axis>(axis));
  return number == matrices.owner();
}

// Where each part starts.
struct NewtonSchulzWorkspace {
  NewtonSchulzWorkspace(const pb::OwnedMatrices& matrices, int64_t parts, int64_t element_bytes) {
    const MatrixSides sides = SidesOf(matrices, parts);
    const auto count = static_cast<int64_t>(matrices.count());
    WorkspaceParts all;
    x = all.Add(count * sides.elements() * element_bytes);
    next_x = all.Add(count * sides.elements() * element_bytes);
    gram = all.Add(count * sides.shorter() * sides.shorter() * element_bytes);
    polynomial = all.Add(count * sides.shorter() * sides.shorter() * element_bytes);
    partials = all.Add(count * kMaxPartialSums * 4);
    gemm = all.Add(kGemmWorkspaceBytes);
    bytes = all.bytes();
  }

  int64_t x, next_x, gram, polynomial, partials, gemm, bytes;
};

}  // namespace mplan
