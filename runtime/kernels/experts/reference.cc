// Reference kernels of the ops on rows that are sorted by expert.

#include "runtime/kernels/elementwise/reference.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <vector>

#include "runtime/kernels/fp8/reference.h"
#include "schema/fp8_blocks.h"
#include "schema/fused_gemm.h"

namespace mplan::reference {
namespace {

// [tokens, top_k, columns]: each pair's output of its expert, or zero if it was dropped.
template <typename Op>
at::Tensor ExpertOutputs(const Op& op, const Arena& arena) {
  const at::Tensor rows = arena.Indices(op.rows());
  const at::Tensor sums =
      arena.Float(op.y()).unflatten(0, {-1, std::min(rows.size(0), arena[op.y()].size(0))}).sum(0);
  return sums.index_select(0, rows.clamp_min(0))
      .where((rows >= 0).unsqueeze(1), 0)
      .unflatten(0, arena[op.rows()].sizes());
}

// Stores each pair's value, of [tokens, top_k, columns], in its sorted row.
void StoreSorted(const Arena& arena, TensorId out, TensorId rows, const at::Tensor& values) {
  const at::Tensor kept = (arena.Indices(rows) >= 0).nonzero().flatten();
  arena[out].index_copy_(0, arena.Indices(rows).index_select(0, kept),
                         values.flatten(0, 1).index_select(0, kept).to(arena[out].dtype()));
}

// [sender, own expert]: the rows that arrive.
at::Tensor Arrivals(const Arena& arena, TensorId all_offsets) {
  return arena[all_offsets]
      .diff()
      .chunk(arena.rank().GroupSize(pb::EXPERT), 1)
      .at(arena.rank().Coordinate(pb::EXPERT));
}

// Splits the used rows into runs of these lengths, and joins them with the runs' grid transposed.
at::Tensor Transposed(const at::Tensor& rows, const at::Tensor& lengths) {
  const std::vector<at::Tensor> runs =
      rows.narrow(0, 0, lengths.sum().item<int64_t>()).split_with_sizes(OnHost(lengths));
  std::vector<at::Tensor> reordered;
  for (int64_t col = 0; col < lengths.size(1); ++col) {
    for (int64_t row = 0; row < lengths.size(0); ++row)
      reordered.push_back(runs[row * lengths.size(1) + col]);
  }
  return at::cat(reordered);
}

// Some rows of tokens, in fp32.
at::Tensor RowsOf(const Arena& arena, TensorId id, TensorId scale, const at::Tensor& rows) {
  if (scale == kNoTensor) return arena[id].index_select(0, rows).to(at::kFloat);
  const at::Tensor scales = arena[scale];
  return WidenRows(arena[id].view(at::kByte).index_select(0, rows).view(arena[id].scalar_type()),
                   scales.numel() == 1 ? scales : scales.index_select(0, rows));
}

struct Group {
  const Arena& arena;
  int64_t index;
  int64_t first;
  int64_t end;

  at::Tensor Own(TensorId id) const { return arena[id].slice(0, first, end); }

  at::Tensor Input(TensorId id, TensorId tokens, TensorId scale = kNoTensor) const {
    return RowsOf(arena, id, scale,
                  tokens != kNoTensor ? Own(tokens).flatten().to(at::kLong)
                                      : at::arange(first, end, at::device(arena.device()).dtype(at::kLong)));
  }

  // The rows again, of an FP8 transpose.
  at::Tensor FromTranspose(TensorId id, TensorId scale) const {
    const int64_t block = FirstBlockOf(index, first);
    const at::Tensor scales = arena[scale];
    return WidenTranspose(arena[id].narrow(1, block * kFp8Block, end - first),
                          scales.numel() == 1 ? scales : scales.narrow(0, block, Fp8Blocks(end - first)))
        .t();
  }
};

void ForEachGroup(const Arena& arena, TensorId offsets, const auto& work) {
  const std::vector<int64_t> starts = OnHost(arena[offsets]);
  for (int64_t group = 0; group + 1 < std::ssize(starts); ++group)
    work(Group{arena, group, starts[group], starts[group + 1]});
}

// A group's share of a weight's rows, or of a bias's columns.
at::Tensor ShareOf(const Arena& arena, TensorId id, TensorId offsets, int64_t dim, int64_t group) {
  const int64_t length = arena[id].size(dim) / (arena[offsets].size(1) - 1);
  return arena[id].narrow(dim, group * length, length);
}

// One expert's part of an Experts op or its gradient, in fp32, up to the expert's outputs.
template <typename Op>
struct ExpertPass {
  const Op& op;
  const Arena& arena;
  int64_t expert;
  at::Tensor pairs;

  at::Tensor Share(TensorId id, int64_t dim) const { return ShareOf(arena, id, op.offsets(), dim, expert); }
  at::Tensor Matrix(TensorId id) const { return Share(id, 0).to(at::kFloat); }
  at::Tensor Linear(const at::Tensor& input, TensorId matrices, TensorId bias) const {
    const at::Tensor out = input.mm(Matrix(matrices).t());
    return bias != kNoTensor ? out.add_(Share(bias, 1)) : out;
  }

  at::Tensor tokens = pairs.div(arena[op.rows()].size(1), "floor");
  at::Tensor weights = arena[op.weights()].flatten().index_select(0, pairs).unsqueeze(1);
  at::Tensor x = RowsOf(arena, op.x(), op.x_scale(), tokens);
  at::Tensor projected = Linear(x, op.in_matrices(), op.in_bias());
  at::Tensor active = Activate(op.function(), projected);
  at::Tensor y = Linear(active, op.out_matrices(), op.out_bias());
};

template <typename Op>
void ForEachExpert(const Op& op, const Arena& arena, const auto& work) {
  const std::vector<int64_t> starts = OnHost(arena[op.offsets()]);
  const at::Tensor rows = arena.Indices(op.rows());
  for (int64_t expert = 0; expert + 1 < std::ssize(starts); ++expert) {
    if (starts[expert] == starts[expert + 1]) continue;
    work(
        ExpertPass<Op>{op, arena, expert,
                       (rows >= starts[expert]).logical_and_(rows < starts[expert + 1]).nonzero().flatten()});
  }
}

}  // namespace

void Run(const pb::Experts& op, const Arena& arena) {
  const at::Tensor sums = op.addend() != kNoTensor
                              ? arena.Float(op.addend()).clone()
                              : arena[op.out()].new_zeros(arena[op.out()].sizes(), at::kFloat);
  ForEachExpert(op, arena, [&](const auto& pass) { sums.index_add_(0, pass.tokens, pass.y * pass.weights); });
  arena.Store(op.out(), sums);
}

void Run(const pb::ExpertsBackward& op, const Arena& arena) {
  for (const TensorId sum : {op.d_in_matrices(), op.d_in_bias(), op.d_out_matrices(), op.d_out_bias()}) {
    if (sum != kNoTensor && !arena.accumulate()) arena[sum].zero_();
  }
  const at::Tensor d_x = arena[op.d_x()].new_zeros(arena[op.d_x()].sizes(), at::kFloat);
  const at::Tensor d_weights = arena[op.d_weights()].zero_().view(-1);
  ForEachExpert(op, arena, [&](const auto& pass) {
    const auto through_linear = [&](const at::Tensor& d_out, const at::Tensor& input, TensorId matrices,
                                    TensorId d_matrices, TensorId d_bias) {
      pass.Share(d_matrices, 0).add_(d_out.t().mm(input));
      if (d_bias != kNoTensor) pass.Share(d_bias, 1).add_(d_out.sum(0));
      return d_out.mm(pass.Matrix(matrices));
    };
    const at::Tensor d_out = RowsOf(arena, op.d_out(), op.d_out_scale(), pass.tokens);
    d_weights.index_copy_(0, pass.pairs, (d_out * pass.y).sum(1));
    const at::Tensor d_active = through_linear(d_out * pass.weights, pass.active, op.out_matrices(),
                                               op.d_out_matrices(), op.d_out_bias());
    const at::Tensor d_projected = ThroughActivation(op.function(), pass.projected, d_active);
    d_x.index_add_(0, pass.tokens,
                   through_linear(d_projected, pass.x, op.in_matrices(), op.d_in_matrices(), op.d_in_bias()));
  });
  arena.Store(op.d_x(), d_x);
}

void Run(const pb::PlaceArrivals& op, const Arena& arena) {
  const std::vector<int64_t> all_rows = OnHost(arena[op.all_rows()]);
  const std::vector<int64_t> all_offsets = OnHost(arena[op.all_offsets()]);
  const int64_t senders = arena[op.all_offsets()].size(0);
  const int64_t each = std::ssize(all_rows) / senders;
  const int64_t experts = arena[op.offsets()].size(1) - 1;
  // By sender, and by its sorted row.
  std::vector<int64_t> placed(all_rows.size(), -1);
  std::vector<int64_t> offsets = {0};
  for (int64_t expert = 0; expert < experts; ++expert) {
    int64_t& next = offsets.emplace_back(int64_t{offsets.back()});
    for (int64_t sender = 0; sender < senders; ++sender) {
      const int64_t column =
          sender * arena[op.all_offsets()].size(1) + arena.rank().Coordinate(pb::EXPERT) * experts + expert;
      for (int64_t row = all_offsets[column]; row < all_offsets[column + 1]; ++row)
        placed.at(sender * each + row) = next++;
    }
  }
  std::vector<int64_t> rows(all_rows.size());
  for (int64_t pair = 0; pair < std::ssize(rows); ++pair)
    rows[pair] = all_rows[pair] < 0 ? -1 : placed.at(pair / each * each + all_rows[pair]);
  const auto chunk_rows = static_cast<int64_t>(op.chunk_rows());
  const at::Tensor whole = at::tensor(rows);
  arena.Store(op.rows(), whole.masked_fill(whole >= chunk_rows, -1));
  arena.Store(op.offsets(), at::tensor(offsets).clamp_max(chunk_rows));
  if (op.later_rows() == kNoTensor) return;
  arena.Store(op.later_rows(), (whole - chunk_rows).clamp_min(-1));
  arena.Store(op.later_offsets(), (at::tensor(offsets) - chunk_rows).clamp_min(0));
}

void Run(const pb::Permute& op, const Arena& arena) {
  StoreSorted(arena, op.out(), op.rows(),
              op.of_pairs() ? arena[op.x()].unsqueeze(2)
                            : arena[op.x()].unsqueeze(1).expand({-1, arena[op.rows()].size(1), -1}));
}

void Run(const pb::Unpermute& op, const Arena& arena) {
  const at::Tensor outputs = ExpertOutputs(op, arena);
  const at::Tensor sum = (op.weights() != kNoTensor ? outputs * arena[op.weights()].unsqueeze(2) : outputs)
                             .sum(op.of_pairs() ? 2 : 1);
  arena.Store(op.out(), op.addend() != kNoTensor ? sum + arena.Float(op.addend()) : sum);
}

void Run(const pb::UnpermuteBackward& op, const Arena& arena) {
  const at::Tensor d_out = arena.Float(op.d_out()).unsqueeze(1);
  arena.Store(op.d_weights(), (ExpertOutputs(op, arena) * d_out).sum(2));
  StoreSorted(arena, op.d_y(), op.rows(), d_out * arena[op.weights()].unsqueeze(2));
}

void Run(const pb::Regroup& op, const Arena& arena) {
  const at::Tensor arrivals = Arrivals(arena, op.all_offsets());
  const at::Tensor rows = Transposed(arena[op.x()], op.inverse() ? arrivals.t() : arrivals);
  arena[op.out()].narrow(0, 0, rows.size(0)).copy_(rows);
}

void Run(const pb::ExpertOffsets& op, const Arena& arena) {
  const at::Tensor ends = Arrivals(arena, op.all_offsets()).sum(0).cumsum(0);
  arena.Store(op.out(), at::cat({ends.new_zeros({1}), ends}));
}

void Run(const pb::ListTokens& op, const Arena& arena) {
  const at::Tensor rows = arena[op.rows()];
  StoreSorted(arena, op.out(), op.rows(),
              at::arange(rows.size(0), rows.options()).view({-1, 1, 1}).expand({-1, rows.size(1), 1}));
}

void Run(const pb::GroupedGemm& op, const Arena& arena) {
  ForEachGroup(arena, op.offsets(), [&](const Group& group) {
    const auto own = [&](TensorId id, int64_t dim) {
      return ShareOf(arena, id, op.offsets(), dim, group.index);
    };
    at::Tensor matrix = own(op.matrices(), 0).to(at::kFloat);
    if (const TensorId scale = op.matrices_scale(); scale != kNoTensor)
      matrix = WidenSquares(matrix, op.scaling() == pb::PER_TENSOR ? arena[scale] : own(scale, 0));
    const at::Tensor out =
        group.Input(op.x(), op.tokens(), op.x_scale()).mm(op.backward() ? matrix : matrix.t());
    if (op.bias() != kNoTensor) out.add_(own(op.bias(), 1));
    group.Own(op.out()).copy_(out);
  });
}

void Run(const pb::GroupedWeightGradient& op, const Arena& arena) {
  for (const TensorId sum : {op.d_matrices(), op.d_bias()}) {
    if (sum != kNoTensor && !arena.accumulate()) arena[sum].zero_();
  }
  const bool in_fp8 = op.x_scale() != kNoTensor;
  ForEachGroup(arena, op.offsets(), [&](const Group& group) {
    const auto rows_of = [&](TensorId id, TensorId tokens, TensorId scale) {
      return in_fp8 ? group.FromTranspose(id, scale) : group.Input(id, tokens);
    };
    const at::Tensor d_out = rows_of(op.d_out(), op.d_out_tokens(), op.d_out_scale());
    ShareOf(arena, op.d_matrices(), op.offsets(), 0, group.index)
        .add_(d_out.t().mm(rows_of(op.x(), op.x_tokens(), op.x_scale())));
    if (op.d_bias() == kNoTensor) return;
    ShareOf(arena, op.d_bias(), op.offsets(), 1, group.index)
        .add_((in_fp8 ? group.Input(op.uncast_d_out(), kNoTensor) : d_out).sum(0));
  });
}

void Run(const pb::GroupedSwigluGemm& op, const Arena& arena) {
  Run(GemmOf(op), arena);
  Run(ActivationOf(op), arena);
}

void Run(const pb::GroupedSwigluGemmBackward& op, const Arena& arena) {
  Run(GemmOf(op), arena);
  Run(ActivationOf(op), arena);
}

}  // namespace mplan::reference
