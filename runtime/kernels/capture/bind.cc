#include <algorithm>

#include "runtime/kernels/capture/kernels.h"
#include "runtime/kernels/cuda/bind_context.h"
#include "schema/token_share.h"

namespace mplan::gpu {

static_assert(static_cast<int>(RouterTerm::kScores) == pb::SumRouter::Term_MAX);
static_assert(kMaxTokensInGroup <= kMaxSummedTokens);

Kernel Bind(const pb::SumRouter& op, const BindContext& at) {
  const Matrix logits = ToMatrix(at.Typed(op.logits(), pb::F32));
  const Matrix out = at.Like(op.logits(), op.out());
  return Launcher(SumRouterArgs{.logits = logits,
                                .bias = at.Rows(op.bias()),
                                .out = out,
                                .term = static_cast<RouterTerm>(op.term()),
                                .sigmoid = op.sigmoid()});
}

Kernel Bind(const pb::CountChoices& op, const BindContext& at) {
  const View choices = at[op.choices()];
  const View counts = at[op.chosen()];
  return Launcher(CountChoicesArgs{.choices = {.global_positions = at.Longs(op.global_positions()),
                                               .experts = at.Ints(op.choices()),
                                               .tokens = static_cast<int>(at[op.rows()].rows),
                                               .batch_tokens = static_cast<int>(choices.rows),
                                               .top_k = static_cast<int>(choices.cols)},
                                   .rows = at.Ints(op.rows()),
                                   .chosen = at.Ints(op.chosen()),
                                   .kept = at.Ints(op.kept()),
                                   .groups = static_cast<int>(counts.rows),
                                   .experts = static_cast<int>(counts.cols)});
}

Kernel Bind(const pb::TopLogits& op, const BindContext& at) {
  const Matrix logits = at.Rows(op.logits());
  const int64_t first_id = at.rank().Coordinate(op.vocab_axis()) * logits.cols;
  return Launcher(TopLogitsArgs{
      .logits = logits,
      .values = at.Like(op.logits(), op.values()),
      .columns = at.Ints(op.columns()),
      .real_cols = static_cast<int>(std::clamp<int64_t>(op.vocab() - first_id, 0, logits.cols))});
}

}  // namespace mplan::gpu
