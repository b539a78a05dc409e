#include "runtime/selftest/kernels/ops.h"

#include <cmath>

namespace mplan {
namespace {

constexpr int64_t kTokenIdBound = int64_t{1} << 40;

void SetDropout(pb::Dropout& dropout, float probability) {
  dropout.set_probability(probability);
  dropout.set_key(0x0123456789ABCDEF);
}

// Add and Norm share these fields.
template <typename Op>
void SetAddition(Case& c, Op& op, Shape shape, Options options) {
  op.set_x(c.Normal(c.dtype, shape, 0.5));
  if (options.bias) op.set_bias(c.Normal({1, shape.cols}));
  if (options.addend) op.set_residual(c.Normal(shape));
  if (options.dropout == 0) return;
  op.set_token_ids(c.Ids(pb::I64, shape.rows, kTokenIdBound));
  SetDropout(*op.mutable_dropout(), options.dropout);
}

Shape ActivationInput(Shape out, pb::Nonlinearity function) {
  return {out.rows, function == pb::SWIGLU ? 2 * out.cols : out.cols};
}

Shape ShapeOf(const Case& c, TensorId id) {
  return {static_cast<int64_t>(c.tensor(id).rows()), static_cast<int64_t>(c.tensor(id).cols())};
}

// LogitStats and CrossEntropy share these fields.
template <typename Op>
void SetLogits(Case& c, Op& op, Shape logits, int vocab) {
  op.set_logits(c.Normal(c.dtype, logits, 1, 3));
  op.set_labels(c.Ids(pb::I32, logits.rows, vocab));
  op.set_vocab(vocab);
  op.set_vocab_axis(pb::TENSOR);
}

}  // namespace

pb::Embed& AddEmbed(Case& c, Shape out, int64_t table_rows, Options options) {
  pb::Embed& op = *c.AddOp().mutable_embed();
  op.set_ids(c.Ids(pb::I32, out.rows, table_rows * GroupSize(c.plan, pb::TENSOR)));
  op.set_table(c.Normal({table_rows, out.cols}));
  if (options.addend) op.set_addend(c.Normal(out));
  op.set_out(options.in_place ? op.addend() : c.Poisoned(out));
  op.set_vocab_axis(pb::TENSOR);
  return op;
}

pb::EmbedBackward& AddEmbedBackward(Case& c, Shape d_out, int64_t table_rows) {
  pb::EmbedBackward& op = *c.AddOp().mutable_embed_backward();
  op.set_ids(c.Ids(pb::I32, d_out.rows, table_rows * GroupSize(c.plan, pb::TENSOR)));
  op.set_d_out(c.Normal(d_out));
  op.set_d_table(c.Total(pb::F32, {table_rows, d_out.cols}));
  op.set_workspace(c.Workspace(EmbedBackwardWorkspaceBytes(d_out.rows)));
  op.set_vocab_axis(pb::TENSOR);
  return op;
}

pb::Gemm& AddGemm(Case& c, GemmSize size, pb::DType out_type, Options options) {
  pb::Gemm& op = *c.AddOp().mutable_gemm();
  const Shape out{size.rows, size.cols};
  op.set_a(c.Normal(size.transpose_a ? Shape{size.depth, size.rows} : Shape{size.rows, size.depth}));
  op.set_b(c.Normal(c.dtype, size.transpose_b ? Shape{size.cols, size.depth} : Shape{size.depth, size.cols},
                    0, 1 / std::sqrt(static_cast<float>(size.depth))));
  if (options.bias) op.set_bias(c.Normal({1, size.cols}));
  if (options.addend) op.set_addend(c.Normal(out_type, out));
  op.set_out(options.in_place ? op.addend() : c.Total(out_type, out));
  const pb::Gemm& first = c.ops()[0].gemm();
  op.set_workspace(first.workspace() != kNoTensor ? first.workspace() : c.Workspace(kGemmWorkspaceBytes));
  op.set_transpose_a(size.transpose_a);
  op.set_transpose_b(size.transpose_b);
  return op;
}

pb::SwigluGemm& AddSwigluGemm(Case& c, GemmSize size) {
  pb::SwigluGemm& op = *c.AddOp().mutable_swiglu_gemm();
  op.set_x(c.Normal({size.rows, size.depth}));
  op.set_matrix(
      c.Normal(c.dtype, {2 * size.cols, size.depth}, 0, 2 / std::sqrt(static_cast<float>(size.depth))));
  op.set_projected(c.Poisoned({size.rows, 2 * size.cols}));
  op.set_out(c.Poisoned({size.rows, size.cols}));
  return op;
}

pb::SwigluGemmBackward& AddSwigluGemmBackward(Case& c, GemmSize size, Options options) {
  pb::SwigluGemmBackward& op = *c.AddOp().mutable_swiglu_gemm_backward();
  op.set_d_y(c.Normal({size.rows, size.depth}));
  op.set_matrix(c.Normal(c.dtype, {size.depth, size.cols}, 0, 1 / std::sqrt(static_cast<float>(size.depth))));
  op.set_projected(c.Normal(c.dtype, {size.rows, 2 * size.cols}, 0, 2));
  op.set_d_out(c.Poisoned({size.rows, size.cols}));
  op.set_d_projected(options.in_place ? op.projected() : c.Poisoned({size.rows, 2 * size.cols}));
  return op;
}

pb::Add& AddAdd(Case& c, Shape shape, Options options) {
  pb::Add& op = *c.AddOp().mutable_add();
  SetAddition(c, op, shape, options);
  op.set_out(options.in_place ? op.x() : c.Poisoned(shape));
  return op;
}

pb::Norm& AddNorm(Case& c, Shape shape, Options options) {
  pb::Norm& op = *c.AddOp().mutable_norm();
  SetAddition(c, op, shape, options);
  if (options.addend || options.bias || options.dropout > 0)
    op.set_sum(options.in_place ? op.x() : c.Poisoned(shape));
  op.set_gain(c.Normal({1, shape.cols}));
  if (options.centred) op.set_shift(c.Normal({1, shape.cols}));
  op.set_out(c.Poisoned(shape));
  op.set_stats(c.Poisoned(pb::F32, {shape.rows, 2}));
  op.set_centred(options.centred);
  op.set_epsilon(0.01F);
  return op;
}

pb::NormBackward& AddNormBackward(Case& c, Shape shape, Options options) {
  pb::NormBackward& op = *c.AddOp().mutable_norm_backward();
  op.set_d_out(c.Normal(shape));
  op.set_x(c.Normal(shape));
  op.set_gain(c.Normal({1, shape.cols}));
  op.set_stats(c.Normal(pb::F32, {shape.rows, 2}, 1, 0.2F));
  for (int64_t row = 0; row < shape.rows && !options.centred; ++row) c.Set(op.stats(), row, 0, 0);
  if (options.addend) op.set_addend(c.Normal(shape));
  op.set_d_x(options.in_place ? op.d_out() : c.Poisoned(shape));
  op.set_d_gain(c.Total(pb::F32, {1, shape.cols}));
  if (options.centred) op.set_d_shift(c.Total(pb::F32, {1, shape.cols}));
  op.set_workspace(c.Workspace(NormBackwardWorkspaceBytes(shape.rows, shape.cols)));
  op.set_centred(options.centred);
  return op;
}

pb::Rope& AddRope(Case& c, Shape shape, int heads, int head_size, Options options) {
  pb::Rope& op = *c.AddOp().mutable_rope();
  op.set_x(c.Normal(shape));
  op.set_positions(c.Ids(pb::I32, shape.rows, shape.rows));
  op.set_table(c.Normal(pb::F32, {shape.rows, head_size}, 0, 0.7F));
  op.set_out(options.in_place ? op.x() : c.Poisoned(shape));
  op.set_heads(heads);
  return op;
}

pb::Attention& AddAttention(Case& c, AttentionSize size, float dropout) {
  pb::Attention& op = *c.AddOp().mutable_attention();
  const Shape out{size.batch * size.queries, size.heads * size.head_size};
  const int64_t kv_cols = 2 * size.kv_heads * size.head_size;
  const bool apart = size.keys > size.queries;
  op.set_qkv(c.Normal({out.rows, apart ? out.cols : out.cols + kv_cols}));
  if (apart) op.set_kv(c.Normal({size.batch * size.keys, kv_cols}));
  if (dropout > 0) op.set_token_ids(c.Ids(pb::I64, out.rows, kTokenIdBound));
  op.set_out(c.Poisoned(out));
  op.set_stats(c.Poisoned(pb::F32, {size.batch * size.heads, size.queries}));
  op.set_workspace(c.Workspace(AttentionWorkspaceBytes(size)));
  pb::AttentionShape& shape = *op.mutable_shape();
  shape.set_batch(size.batch);
  shape.set_heads(size.heads);
  shape.set_kv_heads(size.kv_heads);
  shape.set_head_size(size.head_size);
  shape.set_context_axis(pb::CONTEXT);
  shape.add_head_axes(pb::TENSOR);
  SetDropout(*shape.mutable_dropout(), dropout);
  return op;
}

pb::AttentionBackward& AddAttentionBackward(Case& c, AttentionSize size, const pb::Attention& forward) {
  pb::AttentionBackward& op = *c.AddOp().mutable_attention_backward();
  op.set_qkv(forward.qkv());
  op.set_kv(forward.kv());
  op.set_token_ids(forward.token_ids());
  op.set_out(forward.out());
  op.set_stats(forward.stats());
  op.set_d_out(c.Normal(ShapeOf(c, forward.out())));
  op.set_d_qkv(c.Poisoned(ShapeOf(c, forward.qkv())));
  if (forward.kv() != kNoTensor) op.set_d_kv(c.Poisoned(ShapeOf(c, forward.kv())));
  op.set_workspace(c.Workspace(AttentionBackwardWorkspaceBytes(size, c.plan.training().deterministic())));
  *op.mutable_shape() = forward.shape();
  return op;
}

pb::Activation& AddActivation(Case& c, Shape shape, pb::Nonlinearity function) {
  pb::Activation& op = *c.AddOp().mutable_activation();
  op.set_x(c.Normal(c.dtype, ActivationInput(shape, function), 0, 2));
  op.set_out(c.Poisoned(shape));
  op.set_function(function);
  return op;
}

pb::ActivationBackward& AddActivationBackward(Case& c, Shape shape, pb::Nonlinearity function,
                                              Options options) {
  pb::ActivationBackward& op = *c.AddOp().mutable_activation_backward();
  op.set_x(c.Normal(c.dtype, ActivationInput(shape, function), 0, 2));
  op.set_d_out(c.Normal(shape));
  op.set_d_x(options.in_place ? op.x() : c.Poisoned(ActivationInput(shape, function)));
  op.set_function(function);
  return op;
}

pb::LogitStats& AddLogitStats(Case& c, Shape logits, int vocab) {
  pb::LogitStats& op = *c.AddOp().mutable_logit_stats();
  SetLogits(c, op, logits, vocab);
  op.set_out(c.Poisoned(pb::F32, {logits.rows, 2}));
  return op;
}

pb::CrossEntropy& AddCrossEntropy(Case& c, Shape logits, int vocab, Options options) {
  pb::CrossEntropy& op = *c.AddOp().mutable_cross_entropy();
  SetLogits(c, op, logits, vocab);
  op.set_state(c.State({.step_samples = 3, .loss_scale = 64}));
  op.set_losses(c.Poisoned(pb::F32, {logits.rows, 1}));
  op.set_d_logits(options.in_place ? op.logits() : c.Poisoned(logits));
  return op;
}

pb::ColumnSum& AddColumnSum(Case& c, Shape shape) {
  pb::ColumnSum& op = *c.AddOp().mutable_column_sum();
  op.set_x(c.Normal(c.dtype, shape, 0.1F));
  op.set_out(c.Total(pb::F32, {1, shape.cols}));
  op.set_workspace(c.Workspace(ColumnSumWorkspaceBytes(shape.rows, shape.cols)));
  op.set_weight(0.75F);
  return op;
}

pb::SumSquares& AddSumSquares(Case& c, int64_t count) {
  pb::SumSquares& op = *c.AddOp().mutable_sum_squares();
  op.set_x(c.Normal(pb::F32, {1, count}));
  op.set_out(c.Total(pb::F32, {1, 1}));
  op.set_workspace(c.Workspace(kSumSquaresWorkspaceBytes));
  op.set_weight(0.75F);
  return op;
}

pb::AdamW& AddAdamW(Case& c, int64_t count, bool skipped) {
  pb::AdamW& op = *c.AddOp().mutable_adam_w();
  const Shape shape{1, count};
  op.set_gradients(c.Normal(pb::F32, shape));
  op.set_state(c.State({.learning_rate = 0.05,
                        .gradient_multiplier = 0.02F,
                        .mean_correction = 3.7F,
                        .variance_correction = 7.0F,
                        .skipped = skipped ? 1 : 0}));
  op.set_master(c.Normal(pb::F32, shape, 0, 0.1F));
  op.set_mean(c.Normal(pb::F32, shape, 0, 0.01F));
  op.set_variance(c.Normal(pb::F32, shape, 1e-4F, 1e-5F));
  if (c.dtype != pb::F32) op.set_weights(c.Normal(shape));
  op.set_weight_decay(0.1F);
  return op;
}

void AddHeadNorms(Case& c, HeadsSize heads, Options options) {
  const Shape vector{1, heads.size};
  pb::HeadNorm forward;
  pb::HeadNormBackward backward;
  if (heads.queries > 0) {
    forward.set_query_gain(c.Normal(vector));
    backward.set_d_query_gain(c.Total(pb::F32, vector));
    if (options.centred) forward.set_query_shift(c.Normal(vector));
    if (options.centred) backward.set_d_query_shift(c.Total(pb::F32, vector));
  }
  if (heads.keys > 0) {
    forward.set_key_gain(c.Normal(vector));
    backward.set_d_key_gain(c.Total(pb::F32, vector));
    if (options.centred) forward.set_key_shift(c.Normal(vector));
    if (options.centred) backward.set_d_key_shift(c.Total(pb::F32, vector));
  }
  forward.set_x(c.Normal(c.dtype, heads.shape(), 0.5));
  forward.set_out(c.Poisoned(heads.shape()));
  pb::HeadNormShape& shape = *forward.mutable_shape();
  shape.set_query_heads(heads.queries);
  shape.set_key_heads(heads.keys);
  shape.set_head_size(heads.size);
  shape.set_centred(options.centred);
  shape.set_epsilon(0.01F);

  backward.set_d_out(c.Normal(heads.shape()));
  backward.set_x(forward.x());
  backward.set_query_gain(forward.query_gain());
  backward.set_key_gain(forward.key_gain());
  backward.set_d_x(options.in_place ? backward.d_out() : c.Poisoned(heads.shape()));
  backward.set_workspace(
      c.Workspace(NormBackwardWorkspaceBytes(heads.rows * (heads.queries + heads.keys), heads.size)));
  *backward.mutable_shape() = shape;
  *c.AddOp().mutable_head_norm() = std::move(forward);
  *c.AddOp().mutable_head_norm_backward() = std::move(backward);
}

pb::TopLogits& AddTopLogits(Case& c, Shape logits, int64_t count, int64_t vocab) {
  pb::TopLogits& op = *c.AddOp().mutable_top_logits();
  op.set_logits(c.Normal(logits));
  op.set_values(c.Poisoned({logits.rows, count}));
  op.set_columns(c.Poisoned(pb::I32, {logits.rows, count}));
  op.set_vocab(vocab);
  op.set_vocab_axis(pb::TENSOR);
  return op;
}

void AddAttentionInDocuments(Case& c, AttentionSize size, uint64_t mean_length) {
  const bool deterministic = c.plan.training().deterministic();
  const TensorId positions = c.Poisoned(pb::I32, {size.batch * size.queries, 1});
  for (int64_t row = 0, position = 0; row < size.batch * size.queries; ++row, ++position) {
    if (row % size.queries == 0 || c.random()() % mean_length == 0) position = 0;
    c.Set(positions, row, 0, static_cast<double>(position));
  }
  pb::Attention& forward = AddAttention(c, size);
  pb::AttentionBackward& backward = AddAttentionBackward(c, size, forward);
  forward.set_document_positions(positions);
  backward.set_document_positions(positions);
  forward.set_workspace(c.Workspace(AttentionWorkspaceBytes(size) + DocumentMaskBytes(size)));
  backward.set_workspace(
      c.Workspace(AttentionBackwardWorkspaceBytes(size, deterministic) + DocumentMaskBytes(size)));
}

}  // namespace mplan
