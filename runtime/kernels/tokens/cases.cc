#include "runtime/kernels/tokens/cases.h"

#include "runtime/selftest/kernels/table.h"
#include "schema/workspace.h"

namespace mplan {

void AddSplitBatch(Case& c, int64_t length) {
  const int members = GroupSize(c.plan, pb::CONTEXT);
  pb::SplitBatch& op = *c.AddOp().mutable_split_batch();
  op.set_samples(c.Normal(pb::I32, {3, length + 1}, 25000, 5000));
  op.set_sample_ids(c.Ids(pb::I64, 3, int64_t{1} << 33));
  const Shape column{3 * length / members, 1};
  op.set_tokens(c.Poisoned(pb::I32, column));
  op.set_labels(c.Poisoned(pb::I32, column));
  op.set_positions(c.Poisoned(pb::I32, column));
  op.set_global_positions(c.Poisoned(pb::I64, column));
  op.set_context_axis(pb::CONTEXT);
}

void AddFindDocuments(Case& c, int64_t length, int64_t vocab) {
  const int members = GroupSize(c.plan, pb::CONTEXT);
  pb::FindDocuments& op = *c.AddOp().mutable_find_documents();
  op.set_samples(c.Poisoned(pb::I32, {3, length + 1}));
  for (int64_t cell = 0; cell < 3 * (length + 1); ++cell)
    c.Set(op.samples(), cell % 3, cell / 3, static_cast<double>(c.random()() % vocab));
  op.set_positions(c.Poisoned(pb::I32, {3 * length / members, 1}));
  op.set_ends(c.Poisoned(pb::F32, {3 * length / members, 1}));
  op.set_end_token(1);
  op.set_context_axis(pb::CONTEXT);
}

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

namespace {

void Batches(Case& c) {
  c.Join(pb::CONTEXT, 2, 3);
  AddSplitBatch(c, 300);
  AddFindDocuments(c, 1200, 50);
}

void Embeddings(Case& c) {
  c.Join(pb::TENSOR, 1, 3);
  AddEmbed(c, kRows, 11, {.addend = true});
  AddEmbedBackward(c, {1100, 24}, 8);
  AddEmbedBackward(c, {9000, 24}, 257).set_pad_token(260);
}

void ShiftedBatches(Case& c) {
  c.Join(pb::CONTEXT, 2, 3);
  pb::ShiftBatch& op = *c.AddOp().mutable_shift_batch();
  op.set_samples(c.Normal(pb::I32, {3, 301}, 50, 5));
  op.set_tokens(c.Poisoned(pb::I32, {300, 1}));
  op.set_labels(c.Poisoned(pb::I32, {300, 1}));
  op.set_ignored(c.Poisoned(pb::F32, {300, 1}));
  op.set_distance(2);
  op.set_context_axis(pb::CONTEXT);
  op.set_end_token(50);
  op.set_within_documents(true);
  op.set_masks_ends(true);
}

void ScaledEmbeddings(Case& c) {
  AddEmbed(c, kRows, 11, {}).set_scale(3);
  AddEmbedBackward(c, {1100, 24}, 8).set_scale(3);
}

}  // namespace

Checks TokensChecks() {
  return {
      {"batches", {pb::F32}, Batches},
      {"embeddings", kAllTypes, Embeddings},
      {"shifted batches", {pb::F32}, ShiftedBatches},
      {"scaled embeddings", kAllTypes, ScaledEmbeddings},
  };
}

}  // namespace mplan
