// The ops that create and update the parameters.

#include <algorithm>
#include <utility>

#include "schema/checksum_columns.h"
#include "schema/ops/master.h"
#include "schema/state.h"

namespace mplan::definitions {
namespace {

void CheckInitialize(const pb::Initialize& op, const Checker& c) {
  if (std::cmp_greater_equal(op.bucket(), c.program().buckets_size())) c.Refuse("names no bucket");
  const pb::Bucket& bucket = c.program().buckets(static_cast<int>(op.bucket()));
  const double shards = op.shard_only() ? c.Members(ShareAxis(c.program(), bucket)) : 1;
  c.Is(op.out(), {c[op.out()].dtype == pb::I16 ? pb::I16 : c.Float(op.out()).dtype, 1,
                  c[bucket.weights()].elements() / shards});
}

void CheckAdamW(const pb::AdamW& op, const Checker& c) {
  const double count = CheckMaster(op, c);
  for (const TensorId id : {op.gradients(), op.exp_avg(), op.exp_avg_sq()})
    c.Is(id, {c[id].dtype == pb::BF16 ? pb::BF16 : pb::F32, 1, count});
  c.Is(op.exp_avg_sq(), c[op.exp_avg()]);
  c.IsStepState(op.state());
  c.Is(op.checksums(), {pb::I64, 1, ChecksumColumns::kOfUpdate});
  for (const double beta : {op.beta1(), op.beta2()})
    c.Require(beta >= 0 && beta < 1, "each beta must be in [0, 1)");
}

void CheckMeasureUpdate(const pb::MeasureUpdate& op, const Checker& c) {
  const double count = CheckMaster(op, c);
  for (const TensorId id : {op.gradients(), op.exp_avg(), op.exp_avg_sq(), op.direction()})
    c.Is(id, {c[id].dtype == pb::BF16 ? pb::BF16 : pb::F32, 1, count});
  const bool is_adam = op.direction() == kNoTensor;
  c.Require((op.exp_avg() != kNoTensor) == is_adam && (op.exp_avg_sq() != kNoTensor) == is_adam,
            "it takes both of AdamW's moments, or Muon's direction");
  c.IsStepState(op.state());
  c.Is(op.sums(), {pb::F32, c[op.sums()].rows, 3});
  c.Require(c.plan().logging().norms_interval() > 0, "the plan must give its interval");
  c.Require(!op.ends().empty() && op.ends_size() == op.rows_size() && std::ranges::is_sorted(op.ends()) &&
                static_cast<double>(*op.ends().rbegin()) == count * c.Members(op.shard_axis()) &&
                std::ranges::max(op.rows()) < c[op.sums()].rows,
            "its runs must cover the bucket, and each must have a row");
}

void CheckClipHeads(const pb::ClipHeads& op, const Checker& c) {
  const double count = CheckMaster(op, c);
  const double heads = c[op.largest_scores()].cols;
  const auto rows = static_cast<double>(op.rows());
  c.Is(op.largest_scores(), {pb::F32, 1, heads});
  c.IsStepState(op.state());
  c.Is(op.checksums(), {pb::I64, 1, ChecksumColumns::kOfUpdate});
  c.Require(op.score_limit() > 0, "the scores' limit must be positive");
  c.Require(op.rows() > 0 && op.cols() > 0 &&
                static_cast<double>(op.offset()) + rows * static_cast<double>(op.cols()) <=
                    count * c.Members(op.shard_axis()),
            "the projection must lie in its bucket");
  c.Require(
      Divides(op.group_heads(), heads) &&
          heads / op.group_heads() * static_cast<double>(op.group_rows()) == rows * c.Members(op.row_axis()),
      "the groups of heads must cover the projection's rows");
}

}  // namespace

constinit const Definition<pb::Initialize> kInitializeOp = {
    .traits = kMemoryBoundKernel,
    .check = CheckInitialize,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "initialize",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::PrepareUpdate> kPrepareUpdateOp = {
    .traits = {kKernel, CostClass::kOptimizer, kNoWeightRole, kNeverTap},
    .check =
        [](const pb::PrepareUpdate& op, const Checker& c) {
          c.IsScalar(op.squares());
          c.IsStepState(op.state());
          c.IsScalar(op.ignored());
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "prepare_update",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::PrepareUpdate& op,
                  const Context&) { return Flavour({{op.ignored(), "ignored"}}); },
    .support = NoFallback(),
};

constinit const Definition<pb::AdamW> kAdamWOp = {
    .traits = {kKernel, CostClass::kOptimizer, kUpdatesWeights, kNeverTap},
    .check = CheckAdamW,
    .routed = kNotRouted,
    .work = [](const pb::AdamW& op, const Context& c) { return WorkOfUpdate(op, c); },
    .profile_name = "adam_w",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::AdamW& op, const Context& c) {
          return Flavour({{op.weights(), "weights"}, {c[op.exp_avg()].dtype != pb::F32, "rounded"}});
        },
    .support = NoFallback(),
};

constinit const Definition<pb::ClipHeads> kClipHeadsOp = {
    .traits = {kKernel, CostClass::kOptimizer, kAmendsUpdate, kNeverTap},
    .check = CheckClipHeads,
    .routed = kNotRouted,
    // Most steps clip no head.
    .work = [](const pb::ClipHeads& op,
               const Context& c) { return OpWork{.bytes = c.Bytes(op.largest_scores())}; },
    .profile_name = "clip_heads",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::MeasureUpdate> kMeasureUpdateOp = {
    .traits = {kKernel, CostClass::kOptimizer, kPreparesUpdate, kNeverTap},
    .check = CheckMeasureUpdate,
    .routed = kNotRouted,
    // Of the mean step.
    .work =
        [](const pb::MeasureUpdate&, const Context& c) {
          return OpWork{.bytes = c.OperandBytes() / static_cast<double>(c.plan().logging().norms_interval())};
        },
    .profile_name = "measure_update",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::SignUpdate> kSignUpdateOp = {
    .traits = {kKernel, CostClass::kOptimizer, kUpdatesWeights, kNeverTap},
    .check =
        [](const pb::SignUpdate& op, const Checker& c) {
          for (const TensorId id : {op.gradients(), op.weights()})
            c.Is(id, {pb::F32, 1, c[op.weights()].cols});
          c.Is(op.checksums(), {pb::I64, 1, ChecksumColumns::kOfUpdate});
          c.IsStepState(op.state());
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "sign_update",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

}  // namespace mplan::definitions
