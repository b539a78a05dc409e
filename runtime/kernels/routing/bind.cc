#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/routing/kernels.h"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

Choices ChoicesOf(const auto& op, const BindContext& at) {
  return {.global_positions = at.Longs(op.global_positions()),
          .experts = at.Ints(op.choices()),
          .tokens = static_cast<int>(at[op.global_positions()].elements()),
          .batch_tokens = static_cast<int>(at[op.choices()].rows),
          .seq_length = static_cast<int>(at.rank().plan().training().seq_length()),
          .top_k = at.Columns(op.choices())};
}

Routing RoutingOf(const auto& op, const BindContext& at) {
  return {.logits = ToMatrix(at.Typed(op.logits(), pb::F32)),
          .bias = at.Rows(op.bias()),
          .choices = ChoicesOf(op, at),
          .tokens_per_expert = at.Ints(op.tokens_per_expert()),
          .softmax_first = op.softmax_first(),
          .sigmoid = op.sigmoid(),
          .scale = op.has_scale() ? op.scale() : 1};
}

}  // namespace

Kernel Bind(const pb::TopK& op, const BindContext& at) {
  return Launcher(TopKArgs{.logits = ToMatrix(at.Typed(op.logits(), pb::F32)),
                           .bias = at.Rows(op.bias()),
                           .choices = ChoicesOf(op, at),
                           .balancing_bias = at.Floats(op.balancing_bias()),
                           .groups = static_cast<int>(op.groups()),
                           .top_groups = static_cast<int>(op.top_groups())});
}

Kernel Bind(const pb::SortByExpert& op, const BindContext& at) {
  const Choices choices = ChoicesOf(op, at);
  const int experts = at.Columns(op.tokens_per_expert());
  const int64_t bytes =
      SortByExpertWorkspaceBytes(choices.batch_tokens, choices.tokens, choices.top_k, experts);
  return Launcher(SortByExpertArgs{.choices = choices,
                                   .experts = experts,
                                   .capacity = static_cast<int>(op.capacity()),
                                   .rows = at.Ints(op.rows()),
                                   .offsets = at.Ints(op.offsets()),
                                   .tokens_per_expert = at.Ints(op.tokens_per_expert()),
                                   .load = at.Floats(op.load()),
                                   .workspace = at.Workspace<int32_t>(op.workspace(), bytes),
                                   .accumulate = at.accumulate()});
}

Kernel Bind(const pb::Gate& op, const BindContext& at) {
  return Launcher(GateArgs{
      .routing = RoutingOf(op, at), .weights = at.Floats(op.weights()), .losses = at.Floats(op.losses())});
}

Kernel Bind(const pb::GateBackward& op, const BindContext& at) {
  return Launcher(GateBackwardArgs{.routing = RoutingOf(op, at),
                                   .d_weights = at.Floats(op.d_weights()),
                                   .state = at[op.state()].As<StepState>(),
                                   .d_logits = at.Rows(op.d_logits()),
                                   .balance_weight = op.balance_weight(),
                                   .z_weight = op.z_weight()});
}

Kernel Bind(const pb::ExcessLoad& op, const BindContext& at) {
  return Launcher(ExcessLoadArgs{.choices = ChoicesOf(op, at),
                                 .experts = at.Columns(op.out()),
                                 .out = at.Floats(op.out()),
                                 .accumulate = at.accumulate()});
}

}  // namespace mplan::gpu
