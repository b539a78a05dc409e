#include "runtime/kernels/norm/cases.h"

#include "runtime/kernels/elementwise/cases.h"
#include "runtime/selftest/kernels/table.h"
#include "schema/workspace.h"

namespace mplan {

pb::Norm& AddNorm(Case& c, Shape shape, Options options) {
  pb::Norm& op = *c.AddOp().mutable_norm();
  SetAddition(c, op, shape, options);
  if (options.addend || options.bias || options.dropout > 0)
    op.set_sum(options.in_place ? op.x() : c.Poisoned(shape));
  op.set_weight(c.Normal({1, shape.cols}));
  if (options.layer_norm) op.set_bias(c.Normal({1, shape.cols}));
  op.set_out(c.Poisoned(shape));
  op.set_stats(c.Poisoned(pb::F32, {shape.rows, 2}));
  op.set_layer_norm(options.layer_norm);
  op.set_epsilon(0.01F);
  return op;
}

pb::NormBackward& AddNormBackward(Case& c, Shape shape, Options options) {
  pb::NormBackward& op = *c.AddOp().mutable_norm_backward();
  op.set_d_out(c.Normal(shape));
  op.set_x(c.Normal(shape));
  op.set_weight(c.Normal({1, shape.cols}));
  op.set_stats(c.Normal(pb::F32, {shape.rows, 2}, 1, 0.2F));
  for (int64_t row = 0; row < shape.rows && !options.layer_norm; ++row) c.Set(op.stats(), row, 0, 0);
  if (options.addend) op.set_addend(c.Normal(shape));
  op.set_d_x(options.in_place ? op.d_out() : c.Poisoned(shape));
  op.set_d_weight(c.Total(pb::F32, {1, shape.cols}));
  if (options.layer_norm) op.set_d_bias(c.Total(pb::F32, {1, shape.cols}));
  op.set_workspace(c.Workspace(NormBackwardWorkspaceBytes(shape.rows, shape.cols)));
  op.set_layer_norm(options.layer_norm);
  return op;
}

namespace {

void Norms(Case& c) {
  for (const Options options : {Options{}, kEverything}) {
    AddNorm(c, kRows, options);
    AddNormBackward(c, kRows, options);
  }
  AddNorm(c, kRows, {}).set_zero_centered(true);
  AddNormBackward(c, kRows, {}).set_zero_centered(true);
}

// Zero-centred too.
void SplitNorms(Case& c) {
  const Shape column{kRows.rows, 1};
  for (const Shape shape : {kRows, Shape{5, 5003}}) {
    pb::RowDot& dot = *c.AddOp().mutable_row_dot();
    dot.set_x(c.Normal(shape));
    dot.set_y(c.Normal(shape));
    if (shape.rows == kRows.rows) dot.set_weight(c.Normal({1, shape.cols}));
    dot.set_out(c.Poisoned(pb::F32, {shape.rows, 1}));
    dot.set_zero_centered(dot.weight() != kNoTensor);
    dot.set_factor(0.01F);
  }
  pb::Norm& forward = AddNorm(c, kRows, {});
  forward.set_mean_squares(c.Normal(pb::F32, column, 2, 0.1F));
  forward.set_zero_centered(true);
  pb::NormBackward& backward = AddNormBackward(c, kRows, {});
  backward.set_mean_products(c.Normal(pb::F32, column));
  backward.set_zero_centered(true);
}

struct HeadsSize {
  int64_t rows = 0;
  int queries = 0;
  int keys = 0;
  int size = 0;

  // As many value heads as key heads pass through.
  Shape shape() const { return {rows, int64_t{queries + 2 * keys} * size}; }
};

// The forward pass and the backward.
void AddHeadNorms(Case& c, HeadsSize heads, Options options, bool zero_centered = false) {
  const Shape vector{1, heads.size};
  pb::HeadNorm forward;
  pb::HeadNormBackward backward;
  if (heads.queries > 0) {
    forward.set_query_weight(c.Normal(vector));
    backward.set_d_query_weight(c.Total(pb::F32, vector));
    if (options.layer_norm) forward.set_query_bias(c.Normal(vector));
    if (options.layer_norm) backward.set_d_query_bias(c.Total(pb::F32, vector));
  }
  if (heads.keys > 0) {
    forward.set_key_weight(c.Normal(vector));
    backward.set_d_key_weight(c.Total(pb::F32, vector));
    if (options.layer_norm) forward.set_key_bias(c.Normal(vector));
    if (options.layer_norm) backward.set_d_key_bias(c.Total(pb::F32, vector));
  }
  forward.set_x(c.Normal(c.dtype, heads.shape(), 0.5));
  forward.set_out(c.Poisoned(heads.shape()));
  pb::HeadNormShape& shape = *forward.mutable_shape();
  shape.set_query_heads(heads.queries);
  shape.set_key_heads(heads.keys);
  shape.set_head_size(heads.size);
  shape.set_layer_norm(options.layer_norm);
  shape.set_epsilon(0.01F);
  shape.set_zero_centered(zero_centered);

  backward.set_d_out(c.Normal(heads.shape()));
  backward.set_x(forward.x());
  backward.set_query_weight(forward.query_weight());
  backward.set_key_weight(forward.key_weight());
  backward.set_d_x(options.in_place ? backward.d_out() : c.Poisoned(heads.shape()));
  backward.set_workspace(
      c.Workspace(NormBackwardWorkspaceBytes(heads.rows * (heads.queries + heads.keys), heads.size)));
  *backward.mutable_shape() = shape;
  *c.AddOp().mutable_head_norm() = std::move(forward);
  *c.AddOp().mutable_head_norm_backward() = std::move(backward);
}

// Each size of team, heads with a ragged end, each kind alone, and more heads than teams.
void QkNorms(Case& c) {
  for (const HeadsSize heads : {HeadsSize{1, 1, 1, 6},
                                {7, 3, 1, 10},
                                {33, 4, 2, 24},
                                {5, 2, 0, 64},
                                {9, 0, 1, 80},
                                {40, 32, 8, 128},
                                {1100, 4, 1, 256}}) {
    AddHeadNorms(c, heads, {.in_place = true});
    AddHeadNorms(c, heads, {.layer_norm = true});
    AddHeadNorms(c, heads, {}, /*zero_centered=*/true);
  }
}

// Heads that turn whole, and in part.
void QkNormsWithRope(Case& c) {
  for (const auto& [heads, turned] :
       {std::pair(HeadsSize{40, 32, 8, 128}, 128), {{33, 3, 1, 80}, 32}, {{9, 2, 1, 256}, 64}}) {
    AddHeadNorms(c, heads, {.in_place = true});
    const TensorId positions = c.Ids(pb::I32, heads.rows, heads.rows);
    const TensorId table = c.Normal(pb::F32, {heads.rows, turned}, 0, 0.7F);
    const auto turn = [&](auto& op) {
      op.set_positions(positions);
      op.set_table(table);
    };
    auto& ops = *c.program().mutable_blocks(0)->mutable_ops();
    turn(*ops[ops.size() - 2].mutable_head_norm());
    turn(*ops[ops.size() - 1].mutable_head_norm_backward());
  }
}

// The weights' gradients sum RoPE's rounded results.
std::string RopeFaults(Device& gpu, const Case& c) {
  Expectation expected;
  for (const pb::Op& op : c.ops()) {
    const pb::HeadNormBackward& sums = op.head_norm_backward();
    expected.rounded_sums.insert(expected.rounded_sums.end(), {sums.d_query_weight(), sums.d_key_weight()});
  }
  return Faults(gpu, c, expected);
}

void MisalignedQkNorms(Case& c) {
  c.accumulate = true;
  c.skew = 1;
  QkNorms(c);
}

}  // namespace

Checks NormChecks() {
  return {
      {"norms", kAllTypes, Norms},
      {"norms across tensor ranks", kAllTypes, SplitNorms},
      {"QK norms", kAllTypes, QkNorms},
      {"QK norms with RoPE", kAllTypes, QkNormsWithRope, RopeFaults},
      {"misaligned QK norms", kAllTypes, MisalignedQkNorms},
      {"QK norms of wide heads", kAllTypes, [](Case& c) { AddHeadNorms(c, {3, 2, 1, 264}, {}); },
       Expecting({.fallback = true})},
  };
}

}  // namespace mplan
