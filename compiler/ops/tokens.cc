// The ops at the two ends of the model, which deal in token ids.

#include "compiler/ops/ops.h"
#include "schema/rank.h"
#include "schema/workspace.h"

namespace mplan {
namespace {

int64_t OwnRows(Builder& b, TensorId samples, pb::Axis context_axis) {
  const Type type = b.TypeOf(samples);
  return type.rows * (type.cols - 1) / GroupSize(b.module().plan, context_axis);
}

}  // namespace

Samples FetchBatch(Builder& b, int64_t micro_batch, int64_t seq_length) {
  pb::FetchBatch& op = *b.Emit().mutable_fetch_batch();
  op.set_samples(b.New({pb::I32, micro_batch, seq_length + 1}, ".samples"));
  op.set_sample_ids(b.New({pb::I64, micro_batch, 1}, ".sample_ids"));
  return {.samples = op.samples(), .ids = op.sample_ids()};
}

Batch SplitBatch(Builder& b, Samples samples, pb::Axis context_axis) {
  const int64_t rows = OwnRows(b, samples.samples, context_axis);
  pb::SplitBatch& op = *b.Emit().mutable_split_batch();
  op.set_samples(samples.samples);
  op.set_sample_ids(samples.ids);
  op.set_tokens(b.New({pb::I32, rows, 1}, ".tokens"));
  op.set_labels(b.New({pb::I32, rows, 1}, ".labels"));
  op.set_positions(b.New({pb::I32, rows, 1}, ".positions"));
  op.set_token_ids(b.New({pb::I64, rows, 1}, ".token_ids"));
  op.set_context_axis(context_axis);
  return {
      .tokens = op.tokens(), .labels = op.labels(), .positions = op.positions(), .token_ids = op.token_ids()};
}

Documents FindDocuments(Builder& b, TensorId samples, int64_t end_token, pb::Axis context_axis) {
  const int64_t rows = OwnRows(b, samples, context_axis);
  pb::FindDocuments& op = *b.Emit().mutable_find_documents();
  op.set_samples(samples);
  op.set_positions(b.New({pb::I32, rows, 1}, ".positions"));
  op.set_ends(b.New({pb::F32, rows, 1}, ".ends"));
  op.set_end_token(end_token);
  op.set_context_axis(context_axis);
  return {.positions = op.positions(), .ends = op.ends()};
}

TensorId Embed(Builder& b, TensorId ids, TensorId table, int64_t pad_token, pb::Axis vocab_axis) {
  pb::Embed& op = *b.Emit().mutable_embed();
  op.set_ids(ids);
  op.set_table(table);
  op.set_out(b.New({b.TypeOf(table).dtype, b.TypeOf(ids).rows, b.TypeOf(table).cols}));
  op.set_vocab_axis(vocab_axis);
  if (pad_token >= 0) op.set_pad_token(pad_token);
  return op.out();
}

void Differentiate(const pb::Embed& op, Gradients& gradients) {
  Builder& b = gradients.builder();
  pb::Op& emitted = b.Emit();
  pb::EmbedBackward& backward = *emitted.mutable_embed_backward();
  backward.set_ids(op.ids());
  backward.set_d_out(gradients.Of(op.out()));
  backward.set_d_table(gradients.OfWeight(op.table(), emitted));
  backward.set_workspace(b.Workspace(EmbedBackwardWorkspaceBytes(b.TypeOf(op.ids()).rows)));
  backward.set_vocab_axis(op.vocab_axis());
  if (op.has_pad_token()) backward.set_pad_token(op.pad_token());
}

TensorId CrossEntropy(Builder& b, TensorId logits, TensorId labels, TensorId ignored, int64_t vocab,
                      pb::Axis vocab_axis) {
  const int64_t rows = b.TypeOf(logits).rows;
  const auto describe = [&](auto& op) {
    op.set_logits(logits);
    op.set_labels(labels);
    op.set_vocab(vocab);
    op.set_vocab_axis(vocab_axis);
  };
  TensorId stats = kNoTensor;
  if (GroupSize(b.module().plan, vocab_axis) > 1) {
    pb::LogitStats& share = *b.Emit().mutable_logit_stats();
    describe(share);
    share.set_out(b.New({pb::F32, rows, 2}, ".stats"));
    stats = Communicate(b, pb::Collective::ALL_GATHER, vocab_axis, share.out());
  }
  pb::CrossEntropy& op = *b.Emit().mutable_cross_entropy();
  describe(op);
  op.set_stats(stats);
  op.set_ignored(ignored);
  op.set_losses(b.New({pb::F32, rows, 1}));
  return op.losses();
}

// The forward op writes the gradient too, while the logits are still in the cache.
void Differentiate(const pb::CrossEntropy& op, Gradients& gradients) {
  Builder& b = gradients.builder();
  pb::CrossEntropy& forward = *gradients.forward().op.mutable_cross_entropy();
  forward.set_state(b.module().state);
  forward.set_d_logits(b.New(b.TypeOf(op.logits())));
  gradients.Give(op.logits(), forward.d_logits());
}

}  // namespace mplan
