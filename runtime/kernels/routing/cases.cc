#include "runtime/kernels/routing/cases.h"

#include "runtime/selftest/kernels/table.h"
#include "schema/workspace.h"

namespace mplan {
namespace {

TensorId GlobalPositions(Case& c, RouterSize size) {
  constexpr int64_t kEarlierMicroBatches = int64_t{1} << 32;
  c.plan.mutable_training()->set_seq_length(size.seq_length);
  const TensorId id = c.Poisoned(pb::I64, {size.tokens(), 1});
  const std::vector<int64_t> token_indices = c.Shuffled(size.batch_tokens());
  for (int64_t token = 0; token < size.tokens(); ++token) {
    const int64_t token_index = size.sharers > 1 ? token_indices[token] : token;
    c.Set(id, token, 0, static_cast<double>(kEarlierMicroBatches * size.batch_tokens() + token_index));
  }
  return id;
}

TensorId Choices(Case& c, RouterSize size, int64_t popular) {
  const TensorId id = c.Poisoned(pb::I32, {size.batch_tokens(), size.top_k});
  std::vector<int64_t> experts = c.Shuffled(popular);
  for (int64_t token_index = 0; token_index < size.batch_tokens(); ++token_index) {
    for (int64_t choice = 0; choice < size.top_k; ++choice) {
      std::swap(experts[choice], experts[choice + c.random()() % (popular - choice)]);
      c.Set(id, token_index, choice, static_cast<double>(experts[choice]));
    }
  }
  return id;
}

template <typename Op>
void SetScores(Case& c, Op& op, RouterSize size, Options options) {
  op.set_logits(c.Normal(pb::F32, {size.tokens(), size.experts}, 1, 2));
  if (options.bias) op.set_bias(c.Normal({1, size.experts}));
  op.set_global_positions(GlobalPositions(c, size));
}

template <typename Op>
void SetRouting(Case& c, Op& op, RouterSize size, Options options) {
  SetScores(c, op, size, options);
  op.set_choices(Choices(c, size, size.experts));
  op.set_tokens_per_expert(c.Normal(pb::I32, {size.sequences, size.experts}, 20, 4));
}

}  // namespace

pb::TopK& AddTopK(Case& c, RouterSize size, Options options) {
  pb::TopK& op = *c.AddOp().mutable_top_k();
  SetScores(c, op, size, options);
  op.set_choices(c.Poisoned(pb::I32, {size.batch_tokens(), size.top_k}));
  return op;
}

pb::SortByExpert& AddSortByExpert(Case& c, RouterSize size, int64_t popular) {
  pb::SortByExpert& op = *c.AddOp().mutable_sort_by_expert();
  op.set_choices(Choices(c, size, popular > 0 ? popular : size.experts));
  op.set_global_positions(GlobalPositions(c, size));
  op.set_rows(c.Poisoned(pb::I32, {size.tokens(), size.top_k}));
  op.set_offsets(c.Poisoned(pb::I32, {1, size.experts + 1}));
  op.set_tokens_per_expert(c.Poisoned(pb::I32, {size.sequences, size.experts}));
  op.set_load(c.Total(pb::F32, {1, size.experts + 1}));
  op.set_workspace(
      c.Workspace(SortByExpertWorkspaceBytes(size.batch_tokens(), size.tokens(), size.top_k, size.experts)));
  return op;
}

pb::Gate& AddGate(Case& c, RouterSize size, Options options) {
  pb::Gate& op = *c.AddOp().mutable_gate();
  SetRouting(c, op, size, options);
  op.set_weights(c.Poisoned(pb::F32, {size.tokens(), size.top_k}));
  op.set_losses(c.Poisoned(pb::F32, {size.tokens(), 2}));
  return op;
}

pb::GateBackward& AddGateBackward(Case& c, RouterSize size, Options options) {
  pb::GateBackward& op = *c.AddOp().mutable_gate_backward();
  SetRouting(c, op, size, options);
  op.set_d_weights(c.Normal(pb::F32, {size.tokens(), size.top_k}));
  op.set_state(c.State({.step_samples = 3, .loss_scale = static_cast<double>(size.seq_length)}));
  op.set_d_logits(c.Poisoned({size.tokens(), size.experts}));
  // Each of the three gradients then has about the same size.
  op.set_balance_weight(0.5F * static_cast<float>(size.seq_length) / static_cast<float>(size.experts));
  op.set_z_weight(0.25F);
  return op;
}

namespace {

void Routers(Case& c) {
  constexpr RouterSize kRouter{2, 700, 16, 2};
  AddTopK(c, kRouter, {.bias = true});
  AddSortByExpert(c, kRouter);
  AddGate(c, kRouter, {.bias = true});
  AddGateBackward(c, kRouter, {.bias = true});
}

void SigmoidRouters(Case& c) {
  constexpr RouterSize kRouter{2, 700, 96, 6};
  c.accumulate = true;
  for (const int groups : {0, 8}) {
    pb::TopK& top_k = AddTopK(c, kRouter, {});
    top_k.set_balancing_bias(c.Normal(pb::F32, {1, kRouter.experts}, -0.9F, 0.1F));
    top_k.set_groups(groups);
    top_k.set_top_groups(groups / 2);
    pb::ExcessLoad& load = *c.AddOp().mutable_excess_load();
    load.set_choices(top_k.choices());
    load.set_global_positions(top_k.global_positions());
    load.set_out(c.Total(pb::F32, {1, kRouter.experts}));
  }
  for (const bool softmax_first : {false, true}) {
    const auto set = [softmax_first](auto& op) {
      op.set_sigmoid(true);
      op.set_softmax_first(softmax_first);
      op.set_scale(2.5F);
    };
    set(AddGate(c, kRouter, {}));
    set(AddGateBackward(c, kRouter, {}));
  }
}

}  // namespace

Checks RoutingChecks() {
  return {
      {"routers", kAllTypes, Routers},
      {"sigmoid routers", kAllTypes, SigmoidRouters},
  };
}

}  // namespace mplan
