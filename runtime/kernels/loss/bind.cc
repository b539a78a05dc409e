#include <algorithm>

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/loss/kernels.h"

namespace mplan::gpu {
namespace {

Logits LogitsOf(const auto& op, const BindContext& at) {
  const Matrix values = at.Rows(op.logits());
  const int64_t first_id = at.rank().Coordinate(op.vocab_axis()) * values.cols;
  return {.values = values,
          .labels = at.Ints(op.labels()),
          .first_id = first_id,
          .real_cols = static_cast<int>(std::clamp<int64_t>(op.vocab() - first_id, 0, values.cols))};
}

}  // namespace

Kernel Bind(const pb::LogitStats& op, const BindContext& at) {
  return Launcher(LogitStatsArgs{.logits = LogitsOf(op, at), .out = at.Floats(op.out())});
}

Kernel Bind(const pb::CrossEntropy& op, const BindContext& at) {
  const Logits logits = LogitsOf(op, at);
  return Launcher(
      CrossEntropyArgs{.logits = logits,
                       .stats = at.Floats(op.stats()),
                       .members = static_cast<int>(at[op.stats()].elements() / (2 * logits.values.rows)),
                       .state = at[op.state()].As<StepState>(),
                       .seq_length = at.rank().plan().training().seq_length(),
                       .losses = at.Floats(op.losses()),
                       .d_logits = at.Like(op.logits(), op.d_logits()),
                       .ignored = at.Floats(op.ignored()),
                       .weight = op.weight(),
                       .z_losses = at.Floats(op.z_losses()),
                       .z_weight = op.z_losses() != kNoTensor ? op.z_weight() : 0});
}

}  // namespace mplan::gpu
