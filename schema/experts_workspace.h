#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "schema/tensor.h"
#include "schema/workspace.h"
#include "support/units.h"

namespace mplan {

// Where one turn of an Experts op, or of its gradient, keeps its values. All are offsets in bytes.
struct ExpertsWorkspace {
  int64_t turn = 0;
  int64_t rows = 0;
  int64_t offsets = 0;
  int64_t inputs = 0;
  int64_t projected = 0;
  int64_t active = 0;
  int64_t outputs = 0;
  int64_t d_outputs = 0;
  int64_t d_active = 0;
  int64_t of_biases = 0;
  int64_t bytes = 0;

  ExpertsWorkspace(const pb::Program& program, const auto& op, bool is_backward) {
    const auto tensor = [&program](TensorId id) -> const pb::Tensor& {
      return program.tensors(static_cast<int>(id));
    };
    const int64_t groups = Elements(tensor(op.offsets())) - 1;
    const auto hidden = static_cast<int64_t>(tensor(op.x()).cols());
    const auto wide = static_cast<int64_t>(tensor(op.in_matrices()).rows()) / groups;
    const auto width = static_cast<int64_t>(tensor(op.out_matrices()).cols());
    const int64_t column =
        static_cast<int64_t>(op.chunk_rows()) * ElementBytes(tensor(op.in_matrices()).dtype());
    const auto take = [this](int64_t size) {
      return std::exchange(bytes, bytes + RoundUp(size, kBufferAlignment));
    };
    turn = take(4);
    rows = take(4 * Elements(tensor(op.rows())));
    offsets = take(4 * (groups + 1));
    inputs = take(column * hidden);
    projected = take(column * wide);
    active = take(column * width);
    // The forward pass is done with its inputs by then.
    outputs = is_backward ? take(column * hidden) : inputs;
    d_outputs = take(is_backward ? column * hidden : 0);
    d_active = take(is_backward ? column * width : 0);
    of_biases = take(is_backward ? GroupedBiasWorkspaceBytes(groups, std::max(hidden, wide)) : 0);
  }
};

}  // namespace mplan
