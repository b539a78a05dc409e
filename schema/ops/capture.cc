// The ops that only taps use.

#include "schema/hooks.h"
#include "schema/kernel_limits.h"
#include "schema/ops/definition.h"
#include "schema/token_share.h"

namespace mplan::definitions {
namespace {

static_assert(kMaxTokensInGroup <= gpu::kMaxSummedTokens);

constexpr Traits kTapKernel = {kKernel, CostClass::kMemoryBound, kNoWeightRole, kOnlyTap};

void CheckSumRouter(const pb::SumRouter& op, const Checker& c) {
  const Dims logits = c.Typed(op.logits(), pb::F32);
  const double groups = c[op.out()].rows;
  c.Require(Divides(groups, logits.rows), "the groups of tokens must be equal");
  c.Is(op.out(), {pb::F32, groups, op.term() == pb::SumRouter::ENTROPY ? 1 : logits.cols});
  c.Is(op.bias(), {c.plan().training().dtype(), 1, logits.cols});
}

void CheckCountChoices(const pb::CountChoices& op, const Checker& c) {
  const Dims pairs = c.Typed(op.rows(), pb::I32);
  const double groups = c[op.chosen()].rows;
  const double experts = c.plan().training().routing().experts();
  c.Require(Divides(groups, pairs.rows), "the groups of tokens must be equal");
  c.Is(op.choices(), {pb::I32, c.MicroBatchTokens(), pairs.cols});
  c.Is(op.global_positions(), {pb::I64, pairs.rows, 1});
  for (const TensorId id : {op.chosen(), op.kept()}) c.Is(id, {pb::I32, groups, experts});
}

bool SharesEvenly(const pb::TokenShare& share, const Context& c) {
  const double members = c.Members(share.context_axis());
  return (members == 1 || Divides(2 * members, c.plan().training().seq_length())) &&
         Divides(share.runs() * c.Members(share.share_axis()), c.MicroBatchTokens() / members);
}

// Whether `layer`, one layer's part of the tensor, makes records of that form.
bool HasForm(const Dims& layer, RecordForm form, const pb::Deliver& op, const Context& c) {
  if (form == RecordForm::kMatrix) return !op.has_tokens();
  const pb::TokenShare& share = op.tokens();
  if (!SharesEvenly(share, c)) return false;
  const double tokens =
      share.of_all_tokens() ? c.MicroBatchTokens() : static_cast<double>(OwnTokenCount(c.plan(), share));
  const bool in_groups = !share.of_all_tokens() && Divides(layer.rows, tokens) &&
                         Divides(tokens / layer.rows, static_cast<double>(UnbrokenTokens(c.plan(), share)));
  switch (form) {
    case RecordForm::kRows: return layer.rows == tokens;
    case RecordForm::kIdRows: return layer.rows == tokens && layer.dtype == pb::I32;
    case RecordForm::kVector: return layer.rows == tokens && layer.cols == 1;
    case RecordForm::kMeanRow: return in_groups && layer.dtype == pb::F32;
    case RecordForm::kMeanScalar: return in_groups && layer.dtype == pb::F32 && layer.cols == 1;
    case RecordForm::kLoss: return in_groups && layer.dtype == pb::F32 && layer.cols <= 2;
    case RecordForm::kCounts: return in_groups && layer.dtype == pb::I32;
    case RecordForm::kMatrix: break;
  }
  return false;
}

void CheckDeliver(const pb::Deliver& op, const Checker& c) {
  const auto& parts = InfoOf(c.op().hook()).parts;
  c.Require(op.part() < parts.size() && !parts.at(op.part()).act_name.empty(),
            "its hook must have its `part`");
  Dims layer = c[op.x()];
  c.Require(Divides(op.layers_size(), layer.rows), "each layer must have an equal run of rows");
  layer.rows /= op.layers_size();
  if (!HasForm(layer, parts.at(op.part()).form, op, c))
    c.RefuseOperand(op.x(), "what its hook records of its tokens");
}

}  // namespace

constinit const Definition<pb::SumRouter> kSumRouterOp = {
    .traits = kTapKernel,
    .check = CheckSumRouter,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "sum_router",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::SumRouter& op, const Context&) { return Flavour({{op.bias(), "bias"}}); },
    .support = {[](const pb::SumRouter& op, const Context& c) {
                  const double tokens = c[op.logits()].rows / c[op.out()].rows;
                  return Unless(tokens <= gpu::kMaxSummedTokens,
                                "a router's tap sums at most {} tokens at once, not {}",
                                gpu::kMaxSummedTokens, tokens);
                },
                kWorksInFp32},
};

constinit const Definition<pb::CountChoices> kCountChoicesOp = {
    .traits = kTapKernel,
    .check = CheckCountChoices,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "count_choices",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::TopLogits> kTopLogitsOp = {
    .traits = kTapKernel,
    .check =
        [](const pb::TopLogits& op, const Checker& c) {
          const Dims logits = c.Float(op.logits());
          const double count = c[op.values()].cols;
          c.Require(count <= logits.cols, "it cannot keep more logits than there are");
          c.Is(op.values(), {logits.dtype, logits.rows, count});
          c.Is(op.columns(), {pb::I32, logits.rows, count});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "top_logits",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Deliver> kDeliverOp = {
    .traits = {kDeliver, CostClass::kMemoryBound, kNoWeightRole, kOnlyTap},
    .check = CheckDeliver,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "deliver",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

}  // namespace mplan::definitions
