#include "runtime/selftest/kernels/expert_ops.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace mplan {
namespace {

std::vector<int64_t> Shuffled(Case& c, int64_t count) {
  std::vector<int64_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  std::ranges::shuffle(values, c.random());
  return values;
}

TensorId TokenIds(Case& c, RouterSize size) {
  constexpr int64_t kEarlierMicroBatches = int64_t{1} << 32;
  c.plan.mutable_training()->set_seq_length(size.seq_length);
  const TensorId id = c.Poisoned(pb::I64, {size.tokens(), 1});
  const std::vector<int64_t> places = Shuffled(c, size.places());
  for (int64_t token = 0; token < size.tokens(); ++token) {
    const int64_t place = size.sharers > 1 ? places[token] : token;
    c.Set(id, token, 0, static_cast<double>(kEarlierMicroBatches * size.places() + place));
  }
  return id;
}

TensorId Choices(Case& c, RouterSize size, int64_t popular) {
  const TensorId id = c.Poisoned(pb::I32, {size.places(), size.top_k});
  std::vector<int64_t> experts = Shuffled(c, popular);
  for (int64_t place = 0; place < size.places(); ++place) {
    for (int64_t choice = 0; choice < size.top_k; ++choice) {
      std::swap(experts[choice], experts[choice + c.random()() % (popular - choice)]);
      c.Set(id, place, choice, static_cast<double>(experts[choice]));
    }
  }
  return id;
}

template <typename Op>
void SetScores(Case& c, Op& op, RouterSize size, Options options) {
  op.set_logits(c.Normal(pb::F32, {size.tokens(), size.experts}, 1, 2));
  if (options.bias) op.set_bias(c.Normal({1, size.experts}));
  op.set_token_ids(TokenIds(c, size));
}

template <typename Op>
void SetRouting(Case& c, Op& op, RouterSize size, Options options) {
  SetScores(c, op, size, options);
  op.set_choices(Choices(c, size, size.experts));
  op.set_demand(c.Normal(pb::I32, {size.sequences, size.experts}, 20, 4));
}

TensorId SortedRows(Case& c, PairsSize size) {
  const TensorId id = c.Poisoned(pb::I32, {size.tokens.rows, size.top_k});
  const std::vector<int64_t> rows = Shuffled(c, size.pairs());
  for (int64_t pair = 0; pair < size.pairs(); ++pair) {
    const bool kept = rows[pair] < size.pairs() - size.dropped;
    c.Set(id, pair / size.top_k, pair % size.top_k, kept ? static_cast<double>(rows[pair]) : -1);
  }
  return id;
}

template <typename Op>
void SetAnswers(Case& c, Op& op, PairsSize size) {
  op.set_y(c.Normal({size.parts * size.pairs(), size.tokens.cols}));
  for (int64_t part = 1; part <= size.parts; ++part)
    c.PoisonRows(op.y(), part * size.pairs() - size.dropped, size.dropped);
  op.set_rows(SortedRows(c, size));
  op.set_weights(c.Normal(pb::F32, {size.tokens.rows, size.top_k}));
}

TensorId AllOffsets(Case& c, ArrivalsSize size) {
  const int64_t experts = size.own_experts * GroupSize(c.plan, pb::EXPERT);
  const TensorId id = c.Poisoned(pb::I32, {size.senders, experts + 1});
  for (int64_t sender = 0; sender < size.senders; ++sender) {
    uint64_t offset = 0;
    for (int64_t expert = 0; expert <= experts; ++expert, offset += c.random()() % (size.most + 1))
      c.Set(id, sender, expert, static_cast<double>(offset));
  }
  return id;
}

int64_t UsedRows(const GroupedSize& size) { return std::reduce(size.groups.begin(), size.groups.end()); }

TensorId Offsets(Case& c, const GroupedSize& size) {
  const TensorId id = c.Poisoned(pb::I32, {1, std::ssize(size.groups) + 1});
  c.Set(id, 0, 0, 0);
  for (int64_t group = 0, end = 0; group < std::ssize(size.groups); ++group)
    c.Set(id, 0, group + 1, static_cast<double>(end += size.groups[group]));
  return id;
}

TensorId GroupedRows(Case& c, const GroupedSize& size, int64_t cols) {
  const TensorId id = c.Normal({UsedRows(size) + size.spare_rows, cols});
  c.PoisonRows(id, UsedRows(size), size.spare_rows);
  return id;
}

pb::GroupedGemm& AddProduct(Case& c, const GroupedSize& size, int64_t from, int64_t to) {
  pb::GroupedGemm& op = *c.AddOp().mutable_grouped_gemm();
  const int64_t groups = std::ssize(size.groups);
  op.set_x(GroupedRows(c, size, from));
  op.set_offsets(Offsets(c, size));
  op.set_matrices(
      c.Normal(c.dtype, {groups * size.outputs, size.inputs}, 0, 1 / std::sqrt(static_cast<float>(from))));
  op.set_out(c.Poisoned({UsedRows(size) + size.spare_rows, to}));
  op.set_workspace(c.Workspace(GroupedGemmWorkspaceBytes(groups)));
  return op;
}

}  // namespace

pb::ChooseExperts& AddChooseExperts(Case& c, RouterSize size, Options options) {
  pb::ChooseExperts& op = *c.AddOp().mutable_choose_experts();
  SetScores(c, op, size, options);
  op.set_choices(c.Poisoned(pb::I32, {size.places(), size.top_k}));
  return op;
}

pb::AssignRows& AddAssignRows(Case& c, RouterSize size, int64_t popular) {
  pb::AssignRows& op = *c.AddOp().mutable_assign_rows();
  op.set_choices(Choices(c, size, popular > 0 ? popular : size.experts));
  op.set_token_ids(TokenIds(c, size));
  op.set_rows(c.Poisoned(pb::I32, {size.tokens(), size.top_k}));
  op.set_offsets(c.Poisoned(pb::I32, {1, size.experts + 1}));
  op.set_demand(c.Poisoned(pb::I32, {size.sequences, size.experts}));
  op.set_load(c.Total(pb::F32, {1, size.experts + 1}));
  op.set_workspace(
      c.Workspace(AssignRowsWorkspaceBytes(size.places(), size.tokens(), size.top_k, size.experts)));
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

pb::Permute& AddPermute(Case& c, PairsSize size) {
  pb::Permute& op = *c.AddOp().mutable_permute();
  op.set_x(c.Normal(size.tokens));
  op.set_rows(SortedRows(c, size));
  op.set_out(c.Poisoned({size.pairs(), size.tokens.cols}));
  return op;
}

pb::Combine& AddCombine(Case& c, PairsSize size, Options options) {
  pb::Combine& op = *c.AddOp().mutable_combine();
  SetAnswers(c, op, size);
  if (options.addend) op.set_addend(c.Normal(size.tokens));
  op.set_out(options.in_place ? op.addend() : c.Poisoned(size.tokens));
  return op;
}

pb::CombineBackward& AddCombineBackward(Case& c, PairsSize size) {
  pb::CombineBackward& op = *c.AddOp().mutable_combine_backward();
  SetAnswers(c, op, size);
  op.set_d_out(c.Normal(size.tokens));
  op.set_d_y(c.Poisoned({size.pairs(), size.tokens.cols}));
  op.set_d_weights(c.Poisoned(pb::F32, {size.tokens.rows, size.top_k}));
  return op;
}

pb::Regroup& AddRegroup(Case& c, ArrivalsSize size, int64_t cols) {
  pb::Regroup& op = *c.AddOp().mutable_regroup();
  const Shape bound{size.senders * size.own_experts * size.most + 1, cols};
  op.set_x(c.Normal(bound));
  op.set_all_offsets(AllOffsets(c, size));
  op.set_out(c.Poisoned(bound));
  return op;
}

pb::ExpertOffsets& AddExpertOffsets(Case& c, ArrivalsSize size) {
  pb::ExpertOffsets& op = *c.AddOp().mutable_expert_offsets();
  op.set_all_offsets(AllOffsets(c, size));
  op.set_out(c.Poisoned(pb::I32, {1, size.own_experts + 1}));
  return op;
}

std::vector<int64_t> RandomGroups(int64_t groups, int64_t rows, double skew) {
  std::mt19937_64 random(rows);
  std::discrete_distribution<int64_t> group(groups, 0, 1, [skew](double place) { return 1 + skew * place; });
  std::vector<int64_t> sizes(groups);
  for (int64_t row = 0; row < rows; ++row) ++sizes[group(random)];
  return sizes;
}

pb::GroupedGemm& AddGroupedGemm(Case& c, const GroupedSize& size, Options options) {
  pb::GroupedGemm& op = AddProduct(c, size, size.inputs, size.outputs);
  if (options.bias) op.set_bias(c.Normal({1, std::ssize(size.groups) * size.outputs}));
  return op;
}

pb::GroupedGemm& AddGroupedGemmBackward(Case& c, const GroupedSize& size) {
  pb::GroupedGemm& op = AddProduct(c, size, size.outputs, size.inputs);
  op.set_backward(true);
  return op;
}

pb::GroupedWeightGradient& AddGroupedWeightGradient(Case& c, const GroupedSize& size, Options options) {
  pb::GroupedWeightGradient& op = *c.AddOp().mutable_grouped_weight_gradient();
  const int64_t groups = std::ssize(size.groups);
  op.set_d_out(GroupedRows(c, size, size.outputs));
  op.set_x(GroupedRows(c, size, size.inputs));
  op.set_offsets(Offsets(c, size));
  op.set_d_matrices(c.Total(pb::F32, {groups * size.outputs, size.inputs}));
  if (options.bias) op.set_d_bias(c.Total(pb::F32, {1, groups * size.outputs}));
  op.set_workspace(c.Workspace(GroupedWeightGradientWorkspaceBytes(groups, size.outputs)));
  return op;
}

TensorId AddCount(Case& c, int64_t count) {
  const TensorId id = c.Poisoned(pb::I32, {1, 1});
  c.Set(id, 0, 0, static_cast<double>(count));
  return id;
}

void ShrinkWorkspaces(Case& c) {
  for (pb::Op& op : *c.program().mutable_blocks(0)->mutable_ops()) {
    if (op.has_grouped_gemm()) {
      op.mutable_grouped_gemm()->set_workspace(c.Workspace(1));
    } else {
      const TensorId d_bias = op.grouped_weight_gradient().d_bias();
      const int64_t sums = d_bias != kNoTensor ? Elements(c.tensor(d_bias)) : 1;
      op.mutable_grouped_weight_gradient()->set_workspace(c.Workspace(4 * kMaxGroupPartialSums * sums));
    }
  }
}

void AddGroupedLayer(Case& c, const GroupedSize& size, Options options) {
  AddGroupedGemm(c, size, options);
  AddGroupedGemmBackward(c, size);
  AddGroupedWeightGradient(c, size, options);
}

pb::SumRouter& AddSumRouter(Case& c, Grouping size, pb::SumRouter::Term term, bool bias) {
  const int64_t experts = size.router.experts;
  pb::SumRouter& op = *c.AddOp().mutable_sum_router();
  op.set_logits(c.Normal(pb::F32, {size.router.tokens(), experts}, 1, 2));
  if (bias) op.set_bias(c.Normal({1, experts}));
  op.set_out(c.Poisoned(pb::F32, {size.groups, term == pb::SumRouter::ENTROPY ? 1 : experts}));
  op.set_term(term);
  return op;
}

void AddCountChoices(Case& c, Grouping size) {
  const auto [router, groups] = size;
  pb::AssignRows& assignment = AddAssignRows(c, router);
  assignment.set_capacity(std::max<int64_t>(router.seq_length * router.top_k / router.experts, 1));
  pb::CountChoices& op = *c.AddOp().mutable_count_choices();
  op.set_choices(assignment.choices());
  op.set_token_ids(assignment.token_ids());
  op.set_rows(assignment.rows());
  op.set_chosen(c.Poisoned(pb::I32, {groups, router.experts}));
  op.set_kept(c.Poisoned(pb::I32, {groups, router.experts}));
}

}  // namespace mplan
