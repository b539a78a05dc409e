#include "runtime/kernels/loss/cases.h"

#include "runtime/selftest/kernels/table.h"

namespace mplan {
namespace {

// LogitStats and CrossEntropy share these fields.
template <typename Op>
void SetLogits(Case& c, Op& op, Shape logits, int vocab) {
  op.set_logits(c.Normal(c.dtype, logits, 1, 3));
  op.set_labels(c.Ids(pb::I32, logits.rows, vocab));
  op.set_vocab(vocab);
  op.set_vocab_axis(pb::TENSOR);
}

}  // namespace

pb::LogitStats& AddLogitStats(Case& c, Shape logits, int vocab) {
  pb::LogitStats& op = *c.AddOp().mutable_logit_stats();
  SetLogits(c, op, logits, vocab);
  op.set_out(c.Poisoned(pb::F32, {logits.rows, 2}));
  return op;
}

pb::CrossEntropy& AddCrossEntropy(Case& c, Shape logits, int vocab, Options options) {
  pb::CrossEntropy& op = *c.AddOp().mutable_cross_entropy();
  SetLogits(c, op, logits, vocab);
  op.set_weight(0.75F);
  op.set_state(c.State({.step_samples = 3, .loss_scale = 64}));
  op.set_losses(c.Poisoned(pb::F32, {logits.rows, 1}));
  op.set_d_logits(options.in_place ? op.logits() : c.Poisoned(logits));
  return op;
}

namespace {

void Losses(Case& c) {
  const TensorId ignored = c.Poisoned(pb::F32, {kRows.rows, 1});
  for (int64_t row = 0; row < kRows.rows; ++row) c.Set(ignored, row, 0, row % 3 == 0 ? 1 : 0);
  AddCrossEntropy(c, kRows, 900, {}).set_ignored(ignored);
  AddCrossEntropy(c, {3, 128256}, 128256, {.in_place = true});
}

void SharedVocabulary(Case& c) {
  c.Join(pb::TENSOR, 1, 2);
  AddLogitStats(c, kRows, 1500);
  AddCrossEntropy(c, kRows, 1500, {}).set_stats(c.Normal(pb::F32, {2 * kRows.rows, 2}, 12, 1));
}

void ZLoss(Case& c) {
  pb::CrossEntropy& op = AddCrossEntropy(c, kRows, 900, {});
  op.set_z_losses(c.Poisoned(pb::F32, {kRows.rows, 1}));
  op.set_z_weight(0.1F);
}

}  // namespace

Checks LossChecks() {
  return {
      {"loss", kAllTypes, Losses},
      {"shared vocabulary", kAllTypes, SharedVocabulary},
      {"z-loss", kAllTypes, ZLoss},
  };
}

}  // namespace mplan
