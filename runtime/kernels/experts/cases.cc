#include "runtime/kernels/experts/cases.h"

#include <cmath>

#include "runtime/selftest/kernels/table.h"
#include "schema/experts_workspace.h"
#include "schema/fp8_blocks.h"

namespace mplan {
namespace {

TensorId SortedRows(Case& c, PairsSize size) {
  const TensorId id = c.Poisoned(pb::I32, {size.tokens.rows, size.top_k});
  const std::vector<int64_t> rows = c.Shuffled(size.pairs());
  for (int64_t pair = 0; pair < size.pairs(); ++pair) {
    const bool kept = rows[pair] < size.pairs() - size.dropped;
    c.Set(id, pair / size.top_k, pair % size.top_k, kept ? static_cast<double>(rows[pair]) : -1);
  }
  return id;
}

template <typename Op>
void SetExpertOutputs(Case& c, Op& op, PairsSize size) {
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

TensorId Input(Case& c, const GroupedSize& size, int64_t cols) {
  return size.tokens > 0 ? c.Normal({size.tokens, cols}) : GroupedRows(c, size, cols);
}

TensorId Matrices(Case& c, const GroupedSize& size, Shape each, int64_t depth) {
  return c.Normal(c.dtype, {std::ssize(size.groups) * each.rows, each.cols}, 0,
                  1 / std::sqrt(static_cast<float>(depth)));
}

pb::GroupedGemm& AddGroupedPass(Case& c, const GroupedSize& size, int64_t from, int64_t to) {
  pb::GroupedGemm& op = *c.AddOp().mutable_grouped_gemm();
  op.set_x(Input(c, size, from));
  op.set_tokens(TokensOfRows(c, size));
  op.set_offsets(Offsets(c, size));
  op.set_matrices(Matrices(c, size, {size.outputs, size.inputs}, from));
  op.set_out(c.Poisoned({size.AllRows(), to}));
  c.AllowSpareRows();
  return op;
}

void SetSwigluGroups(Case& c, auto& op, const GroupedSize& size) {
  op.set_tokens(TokensOfRows(c, size));
  op.set_offsets(Offsets(c, size));
  op.set_used_rows(c.Columns(op.offsets(), std::ssize(size.groups), 1));
  if (size.tokens > 0) op.set_row_weights(c.Normal(pb::F32, {size.AllRows(), 1}));
  c.AllowSpareRows();
}

}  // namespace

TensorId Offsets(Case& c, const GroupedSize& size) {
  const TensorId id = c.Poisoned(pb::I32, {1, std::ssize(size.groups) + 1});
  c.Set(id, 0, 0, 0);
  for (int64_t group = 0, end = 0; group < std::ssize(size.groups); ++group)
    c.Set(id, 0, group + 1, static_cast<double>(end += size.groups[group]));
  return id;
}

TensorId GroupedRows(Case& c, const GroupedSize& size, int64_t cols) {
  const TensorId id = c.Normal({size.AllRows(), cols});
  c.PoisonRows(id, size.UsedRows(), size.spare_rows);
  return id;
}

TensorId TokensOfRows(Case& c, const GroupedSize& size) {
  if (size.tokens == 0) return kNoTensor;
  const TensorId id = c.Ids(pb::I32, size.AllRows(), size.tokens);
  for (int64_t row = size.UsedRows(); row < size.AllRows(); ++row) c.Set(id, row, 0, INT32_MAX);
  return id;
}

pb::Permute& AddPermute(Case& c, PairsSize size) {
  pb::Permute& op = *c.AddOp().mutable_permute();
  op.set_x(c.Normal(size.tokens));
  op.set_rows(SortedRows(c, size));
  op.set_out(c.Poisoned({size.pairs(), size.tokens.cols}));
  c.AllowSpareRows();
  return op;
}

pb::Unpermute& AddUnpermute(Case& c, PairsSize size, Options options) {
  pb::Unpermute& op = *c.AddOp().mutable_unpermute();
  SetExpertOutputs(c, op, size);
  if (options.addend) op.set_addend(c.Normal(size.tokens));
  op.set_out(options.in_place ? op.addend() : c.Poisoned(size.tokens));
  return op;
}

pb::UnpermuteBackward& AddUnpermuteBackward(Case& c, PairsSize size) {
  pb::UnpermuteBackward& op = *c.AddOp().mutable_unpermute_backward();
  SetExpertOutputs(c, op, size);
  op.set_d_out(c.Normal(size.tokens));
  op.set_d_y(c.Poisoned({size.pairs(), size.tokens.cols}));
  op.set_d_weights(c.Poisoned(pb::F32, {size.tokens.rows, size.top_k}));
  c.AllowSpareRows();
  return op;
}

pb::Regroup& AddRegroup(Case& c, ArrivalsSize size, int64_t cols) {
  pb::Regroup& op = *c.AddOp().mutable_regroup();
  const Shape bound{size.senders * size.own_experts * size.most + 1, cols};
  op.set_x(c.Normal(bound));
  op.set_all_offsets(AllOffsets(c, size));
  op.set_out(c.Poisoned(bound));
  c.AllowSpareRows();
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
  std::discrete_distribution<int64_t> group(groups, 0, 1, [skew](double x) { return 1 + skew * x; });
  std::vector<int64_t> sizes(groups);
  for (int64_t row = 0; row < rows; ++row) ++sizes[group(random)];
  return sizes;
}

pb::GroupedGemm& AddGroupedGemm(Case& c, const GroupedSize& size, Options options) {
  pb::GroupedGemm& op = AddGroupedPass(c, size, size.inputs, size.outputs);
  if (options.bias) op.set_bias(c.Normal({1, std::ssize(size.groups) * size.outputs}));
  return op;
}

pb::GroupedGemm& AddGroupedGemmBackward(Case& c, const GroupedSize& size) {
  pb::GroupedGemm& op = AddGroupedPass(c, size, size.outputs, size.inputs);
  op.set_backward(true);
  return op;
}

pb::GroupedWeightGradient& AddGroupedWeightGradient(Case& c, const GroupedSize& size, Options options) {
  pb::GroupedWeightGradient& op = *c.AddOp().mutable_grouped_weight_gradient();
  const int64_t groups = std::ssize(size.groups);
  const bool gathers_x = size.inputs < size.outputs || options.bias;
  op.set_d_out(gathers_x ? GroupedRows(c, size, size.outputs) : Input(c, size, size.outputs));
  op.set_x(gathers_x ? Input(c, size, size.inputs) : GroupedRows(c, size, size.inputs));
  gathers_x ? op.set_x_tokens(TokensOfRows(c, size)) : op.set_d_out_tokens(TokensOfRows(c, size));
  op.set_offsets(Offsets(c, size));
  op.set_d_matrices(c.Total(pb::F32, {groups * size.outputs, size.inputs}));
  if (options.bias) op.set_d_bias(c.Total(pb::F32, {1, groups * size.outputs}));
  if (options.bias) op.set_workspace(c.Workspace(GroupedBiasWorkspaceBytes(groups, size.outputs)));
  return op;
}

pb::GroupedSwigluGemm& AddGroupedSwigluGemm(Case& c, const GroupedSize& size) {
  pb::GroupedSwigluGemm& op = *c.AddOp().mutable_grouped_swiglu_gemm();
  SetSwigluGroups(c, op, size);
  op.set_x(Input(c, size, size.inputs));
  op.set_matrices(Matrices(c, size, {2 * size.outputs, size.inputs}, size.inputs));
  op.set_projected(c.Poisoned({size.AllRows(), 2 * size.outputs}));
  op.set_out(c.Poisoned({size.AllRows(), size.outputs}));
  return op;
}

pb::GroupedSwigluGemmBackward& AddGroupedSwigluGemmBackward(Case& c, const GroupedSize& size) {
  pb::GroupedSwigluGemmBackward& op = *c.AddOp().mutable_grouped_swiglu_gemm_backward();
  SetSwigluGroups(c, op, size);
  op.set_d_y(Input(c, size, size.inputs));
  op.set_matrices(Matrices(c, size, {size.inputs, size.outputs}, size.inputs));
  op.set_projected(GroupedRows(c, size, 2 * size.outputs));
  op.set_d_out(c.Poisoned({size.AllRows(), size.outputs}));
  op.set_d_projected(op.projected());
  if (size.tokens > 0) op.set_d_row_weights(c.Poisoned(pb::F32, {size.AllRows(), 1}));
  return op;
}

void AddGroupedLayer(Case& c, const GroupedSize& size, Options options) {
  AddGroupedGemm(c, size, options);
  AddGroupedGemmBackward(c, size);
  AddGroupedWeightGradient(c, size, options);
}

namespace {

void ExpertRows(Case& c) {
  constexpr PairsSize kPairs{{33, 1160}, 2, 5, 2};
  c.Join(pb::EXPERT, 2, 3);
  AddPermute(c, kPairs);
  AddUnpermute(c, kPairs, {.addend = true});
  AddUnpermuteBackward(c, kPairs);
  AddExpertOffsets(c, {3, 7, 4});
  AddRegroup(c, {3, 7, 4}, 1032);
  AddRegroup(c, {3, 7, 4}, 1032).set_inverse(true);
}

// Most pairs have no row, as where a rank has all tokens. A row is a pair's weight, or a token's values.
void SparseRows(Case& c) {
  constexpr PairsSize kPairs{{67, 1160}, 3, 160};
  const int64_t used = kPairs.pairs() - kPairs.dropped;
  for (const bool of_pairs : {false, true}) {
    const Shape tokens = {kPairs.tokens.rows, of_pairs ? kPairs.top_k : kPairs.tokens.cols};
    const Shape sorted = {used, of_pairs ? 1 : tokens.cols};
    pb::Permute& permute = *c.AddOp().mutable_permute();
    permute.set_x(c.Normal(tokens));
    permute.set_rows(SortedRows(c, kPairs));
    permute.set_out(c.Poisoned(sorted));
    permute.set_of_pairs(of_pairs);
    pb::ListTokens& list = *c.AddOp().mutable_list_tokens();
    list.set_rows(permute.rows());
    list.set_out(c.Poisoned(pb::I32, {used, 1}));
    for (const bool in_place : {false, true}) {
      pb::Unpermute& op = *c.AddOp().mutable_unpermute();
      op.set_y(c.Normal(sorted));
      op.set_rows(permute.rows());
      if (in_place) op.set_addend(c.Normal(tokens));
      if (in_place && !of_pairs) op.set_weights(c.Normal(pb::F32, {tokens.rows, kPairs.top_k}));
      op.set_out(in_place ? op.addend() : c.Poisoned(tokens));
      op.set_of_pairs(of_pairs);
    }
  }
}

// Three senders, each with pairs for this rank, for others and for none.
void PlacedArrivals(Case& c) {
  constexpr int64_t kSenders = 3;
  constexpr int64_t kTokens = 70;
  c.Join(pb::EXPERT, 1, kSenders);
  pb::PlaceArrivals& op = *c.AddOp().mutable_place_arrivals();
  op.set_all_offsets(AllOffsets(c, {kSenders, 7, 6}));
  op.set_all_rows(c.Poisoned(pb::I32, {kSenders * kTokens, 2}));
  for (int64_t sender = 0; sender < kSenders; ++sender) {
    const std::vector<int64_t> rows = c.Shuffled(2 * kTokens);
    for (int64_t pair = 0; pair < 2 * kTokens; ++pair)
      c.Set(op.all_rows(), sender * kTokens + pair / 2, pair % 2,
            static_cast<double>(rows[pair] < 130 ? rows[pair] : -1));
  }
  op.set_rows(c.Poisoned(pb::I32, c.ShapeOf(op.all_rows())));
  op.set_later_rows(c.Poisoned(pb::I32, c.ShapeOf(op.all_rows())));
  op.set_offsets(c.Poisoned(pb::I32, {1, 8}));
  op.set_later_offsets(c.Poisoned(pb::I32, {1, 8}));
  op.set_chunk_rows(40);
}

template <typename Op>
void SetExperts(Case& c, Op& op, const GroupedSize& size, bool with_biases) {
  constexpr Shape kTokens{150, 144};
  constexpr int64_t kTopK = 3;
  constexpr int64_t kWidth = 72;
  const int64_t groups = std::ssize(size.groups);
  const int64_t wide = with_biases ? kWidth : 2 * kWidth;
  op.set_x(c.Normal(kTokens));
  op.set_rows(SortedRows(c, {kTokens, kTopK, kTokens.rows * kTopK - size.UsedRows()}));
  op.set_offsets(Offsets(c, size));
  op.set_weights(c.Normal(pb::F32, {kTokens.rows, kTopK}));
  op.set_in_matrices(c.Normal(c.dtype, {groups * wide, kTokens.cols}, 0, 0.1F));
  op.set_out_matrices(c.Normal(c.dtype, {groups * kTokens.cols, kWidth}, 0, 0.1F));
  if (with_biases) {
    op.set_in_bias(c.Normal({1, groups * wide}));
    op.set_out_bias(c.Normal({1, groups * kTokens.cols}));
  }
  op.set_function(with_biases ? pb::GELU : pb::SWIGLU);
  op.set_chunk_rows(100);
  op.set_workspace(
      c.Workspace(ExpertsWorkspace(c.program(), op, std::is_same_v<Op, pb::ExpertsBackward>).bytes));
}

// No turn, one that is just full, and four.
void ExpertsInTurns(Case& c) {
  for (const GroupedSize& size :
       {GroupedSize{{0, 0, 0}}, GroupedSize{{40, 0, 60}}, GroupedSize{{3, 0, 245, 64}}}) {
    const bool with_biases = size.UsedRows() == 100;
    pb::Experts& forward = *c.AddOp().mutable_experts();
    SetExperts(c, forward, size, with_biases);
    forward.set_addend(c.Normal(c.ShapeOf(forward.x())));
    forward.set_out(with_biases ? c.Poisoned(c.ShapeOf(forward.x())) : forward.addend());

    pb::ExpertsBackward& op = *c.AddOp().mutable_experts_backward();
    SetExperts(c, op, size, with_biases);
    const auto gradient = [&c](TensorId id) {
      return id != kNoTensor ? c.Total(pb::F32, c.ShapeOf(id)) : kNoTensor;
    };
    op.set_d_out(c.Normal(c.ShapeOf(op.x())));
    op.set_d_x(c.Poisoned(c.ShapeOf(op.x())));
    op.set_d_weights(c.Poisoned(pb::F32, c.ShapeOf(op.weights())));
    op.set_d_in_matrices(gradient(op.in_matrices()));
    op.set_d_in_bias(gradient(op.in_bias()));
    op.set_d_out_matrices(gradient(op.out_matrices()));
    op.set_d_out_bias(gradient(op.out_bias()));
  }
}

// Replaces some tokens by FP8 ones, and returns their scales.
TensorId Narrow(Case& c, TensorId& tokens, pb::DType format, bool blockwise) {
  const Shape shape = c.ShapeOf(tokens);
  tokens = c.Normal(format, shape);
  const Shape blocks = blockwise ? Shape{shape.rows, Fp8Blocks(shape.cols)} : Shape{1, 1};
  const TensorId scales = c.Poisoned(pb::F32, blocks);
  for (int64_t i = 0; i < blocks.rows * blocks.cols; ++i)
    c.Set(scales, i / blocks.cols, i % blocks.cols, std::ldexp(0.5, static_cast<int>(c.random()() % 3)));
  return scales;
}

void Fp8TokensInTurns(Case& c) {
  ExpertsInTurns(c);
  for (int index = 0; index < c.ops().size(); ++index) {
    pb::Op& op = *c.program().mutable_blocks(0)->mutable_ops(index);
    const bool blockwise = index < 4;
    const auto narrow_x = [&](auto& details) {
      TensorId x = details.x();
      details.set_x_scale(Narrow(c, x, pb::E4M3, blockwise));
      details.set_x(x);
    };
    if (op.has_experts()) {
      narrow_x(*op.mutable_experts());
      continue;
    }
    pb::ExpertsBackward& backward = *op.mutable_experts_backward();
    narrow_x(backward);
    TensorId d_out = backward.d_out();
    backward.set_d_out_scale(Narrow(c, d_out, blockwise ? pb::E4M3 : pb::E5M2, blockwise));
    backward.set_d_out(d_out);
  }
}

// The kernels round four values on the way, where the reference rounds none.
std::string TurnFaults(Device& gpu, const Case& c) {
  Expectation expected = {.slack = 4};
  for (const pb::Op& op : c.ops()) {
    const pb::ExpertsBackward& sums = op.experts_backward();
    expected.rounded_sums.insert(
        expected.rounded_sums.end(),
        {sums.d_weights(), sums.d_in_matrices(), sums.d_in_bias(), sums.d_out_matrices(), sums.d_out_bias()});
  }
  return Faults(gpu, c, expected);
}

void WeightedActivations(Case& c) {
  const GroupedSize size = {.groups = {61}, .spare_rows = 5};
  const TensorId used = c.Columns(Offsets(c, size), 1, 1);
  for (const auto& [function, cols] : {std::pair(pb::SWIGLU, 776), std::pair(pb::GELU, 37)}) {
    pb::Activation& forward = *c.AddOp().mutable_activation();
    forward.set_x(GroupedRows(c, size, function == pb::SWIGLU ? 2 * cols : cols));
    forward.set_row_weights(c.Normal(pb::F32, {66, 1}));
    forward.set_used_rows(used);
    forward.set_out(c.Poisoned({66, cols}));
    forward.set_function(function);
    c.AllowSpareRows();
    pb::ActivationBackward& op = *c.AddOp().mutable_activation_backward();
    op.set_x(forward.x());
    op.set_row_weights(forward.row_weights());
    op.set_used_rows(used);
    op.set_d_out(GroupedRows(c, size, cols));
    op.set_d_x(c.Poisoned(c.ShapeOf(op.x())));
    op.set_d_row_weights(c.Poisoned(pb::F32, {66, 1}));
    op.set_function(function);
    c.AllowSpareRows();
  }
}

void GroupedGemms(Case& c) {
  GroupedSize size = {{0, 3, 145, 0, 64, 1, 301}, 136, 72, 70};
  AddGroupedLayer(c, size, {.bias = true});
  AddGroupedSwigluGemm(c, size);
  AddGroupedSwigluGemmBackward(c, size);
  size.tokens = 90;
  AddGroupedLayer(c, size, {});
  size.outputs = 328;
  AddGroupedLayer(c, size, {});
  AddGroupedSwigluGemm(c, size);
  AddGroupedSwigluGemmBackward(c, size);
}

void AmpereGroupedGemms(Case& c) {
  UseAmpereKernels(c);
  GroupedGemms(c);
}

}  // namespace

std::string GroupedFaults(Device& gpu, const Case& c) {
  Expectation expected;
  for (const pb::Op& op : c.ops())
    expected.rounded_sums.push_back(op.grouped_swiglu_gemm_backward().d_row_weights());
  return Faults(gpu, c, expected);
}

Checks ExpertsChecks() {
  return {
      {"experts' rows", kAllTypes, ExpertRows},
      {"rows of gathered tokens", kAllTypes, SparseRows},
      {"placing gathered tokens", {pb::F32}, PlacedArrivals},
      {"weighted activations", kAllTypes, WeightedActivations},
      {"experts in turns", kHalves, ExpertsInTurns, TurnFaults},
      {"experts in turns, from FP8", {pb::BF16}, Fp8TokensInTurns, TurnFaults, KernelCheck::Needs::kFp8},
      {"Ampere's grouped GEMMs", kHalves, AmpereGroupedGemms, GroupedFaults},
      {"Hopper's grouped GEMMs", kHalves, GroupedGemms, GroupedFaults, KernelCheck::Needs::kHopper},
  };
}

}  // namespace mplan
