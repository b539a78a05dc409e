// The cross-entropy, over a vocabulary that may be split between ranks.

#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

// Checks the logits and the labels, and returns what the logits are.
Dims CheckLogits(const auto& op, const Checker& c) {
  const Dims logits = c.Float(op.logits());
  c.Is(op.labels(), {pb::I32, logits.rows, 1});
  c.Require(op.vocab() > 0 && op.vocab() <= logits.cols * c.Members(op.vocab_axis()),
            "the vocabulary must lie in the logits");
  return logits;
}

void CheckCrossEntropy(const pb::CrossEntropy& op, const Checker& c) {
  const Dims logits = CheckLogits(op, c);
  const double members = c.Members(op.vocab_axis());
  c.Require(members == 1 || op.stats() != kNoTensor, "a split vocabulary needs every member's `stats`");
  c.Is(op.stats(), {pb::F32, members * logits.rows, 2});
  for (const TensorId id : {op.losses(), op.ignored(), op.z_losses()}) c.Is(id, {pb::F32, logits.rows, 1});
  c.Require(op.d_logits() == kNoTensor || op.state() != kNoTensor, "the gradient needs the `state`");
  c.IsStepState(op.state());
  c.Is(op.d_logits(), logits);
}

}  // namespace

constinit const Definition<pb::LogitStats> kLogitStatsOp = {
    .traits = kMemoryBoundKernel,
    .check = [](const pb::LogitStats& op,
                const Checker& c) { c.Is(op.out(), {pb::F32, CheckLogits(op, c).rows, 2}); },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "logit_stats",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::CrossEntropy> kCrossEntropyOp = {
    .traits = kMemoryBoundKernel,
    .check = CheckCrossEntropy,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "cross_entropy",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::CrossEntropy& op, const Context&) {
          return Flavour({{op.stats(), "stats"},
                          {op.state(), "state"},
                          {op.d_logits(), "d_logits"},
                          {op.ignored(), "ignored"},
                          {op.z_losses(), "z_loss"}});
        },
    .support = NoFallback(),
};

}  // namespace mplan::definitions
