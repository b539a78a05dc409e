// The dispatch of rows to their experts, and the combine.

#include <algorithm>

#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

// Checks what Unpermute and its gradient share. `tokens` is the result, or its gradient.
void CheckExpertOutputs(const auto& op, const Checker& c, TensorId tokens, bool of_pairs = false) {
  const Dims y = c.Float(op.y());
  const Dims pairs = c.Typed(op.rows(), pb::I32);
  c.Require(y.rows < pairs.elements() || Divides(pairs.elements(), y.rows),
            "each part of `y` must have a row for each token and choice");
  c.Is(op.weights(), {pb::F32, pairs.rows, pairs.cols});
  c.Require(!of_pairs || (y.cols == 1 && op.weights() == kNoTensor), "a pair has one value, and no weight");
  c.Is(tokens, {y.dtype, pairs.rows, of_pairs ? pairs.cols : y.cols});
}

// Checks the offsets of all members, and returns how many experts the rank holds.
double CheckAllOffsets(const auto& op, const Checker& c) {
  const double experts = c.plan().training().routing().experts();
  c.Is(op.all_offsets(), {pb::I32, c.Members(pb::EXPERT_GROUP), experts + 1});
  return experts / c.Members(pb::EXPERT);
}

// The verifier proves that both tensors have rows enough.
void CheckAllToAll(const pb::ExpertAllToAll& op, const Checker& c) {
  if (c.op().stream() != 0 || c.Members(pb::EXPERT_GROUP) == 1) c.Refuse("does not fit its expert group");
  CheckAllOffsets(op, c);
  const Dims x = c.Float(op.x());
  c.Is(op.out(), {x.dtype, c[op.out()].rows, x.cols});
}

Sizes AllToAllSizes(const pb::ExpertAllToAll& op, const Context& c, const OpWork& /*work*/) {
  const Dims x = c[op.x()];
  const double rows = std::min(x.rows, BusiestExpertRows(c.plan()));
  return {.groups = c.Members(pb::EXPERT_GROUP),
          .rows = rows,
          .cols = x.cols,
          .bytes = 2 * rows * x.cols * static_cast<double>(ElementBytes(x.dtype))};
}

}  // namespace

constinit const Definition<pb::Permute> kPermuteOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::Permute& op, const Checker& c) {
          const Dims x = c.Float(op.x());
          const double top_k = c[op.rows()].cols;
          c.Is(op.rows(), {pb::I32, x.rows, top_k});
          c.Require(!op.of_pairs() || x.cols == top_k, "`x` must have a value for each pair");
          c.Is(op.out(), {x.dtype, std::min(x.rows * top_k, c[op.out()].rows), op.of_pairs() ? 1 : x.cols});
        },
    .routed = [](const pb::Permute& op) { return Routed{{op.out(), Rows::kSorted}}; },
    .work =
        [](const pb::Permute& op, const Context& c) {
          return OpWork{.bytes = c.OperandBytes() - c.BytesOfIdleTokens(op.x(), op.out())};
        },
    .profile_name = "permute",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::Permute& op, const Context& c) {
          return Flavour(
              {{op.of_pairs(), "of_pairs"}, {c[op.out()].rows < c[op.rows()].elements(), "sparse"}});
        },
    .support = NoFallback(),
};

constinit const Definition<pb::ListTokens> kListTokensOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::ListTokens& op, const Checker& c) {
          c.Is(op.out(), {pb::I32, std::min(c.Typed(op.rows(), pb::I32).elements(), c[op.out()].rows), 1});
        },
    .routed = [](const pb::ListTokens& op) { return Routed{{op.out(), Rows::kSorted}}; },
    .work = kMovesOperands,
    .profile_name = "list_tokens",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Unpermute> kUnpermuteOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::Unpermute& op, const Checker& c) {
          CheckExpertOutputs(op, c, op.out(), op.of_pairs());
          c.Is(op.addend(), c[op.out()]);
        },
    .routed = [](const pb::Unpermute& op) { return Routed{{op.y(), Rows::kSorted}}; },
    .work =
        [](const pb::Unpermute& op, const Context& c) {
          const double idle = op.addend() != kNoTensor ? c.BytesOfIdleTokens(op.out(), op.y()) : 0;
          return OpWork{.bytes = c.OperandBytes() - 2 * idle};
        },
    .profile_name = "combine",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::Unpermute& op, const Context& c) {
          return Flavour({{op.weights(), "weights"},
                          {op.addend(), "addend"},
                          {op.of_pairs(), "of_pairs"},
                          {c[op.y()].rows < c[op.rows()].elements(), "sparse"}});
        },
    .support = NoFallback(),
};

constinit const Definition<pb::UnpermuteBackward> kUnpermuteBackwardOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::UnpermuteBackward& op, const Checker& c) {
          CheckExpertOutputs(op, c, op.d_out());
          c.Is(op.d_y(),
               {c[op.y()].dtype, std::min(c[op.y()].rows, c[op.rows()].elements()), c[op.y()].cols});
          c.Is(op.d_weights(), c[op.weights()]);
        },
    .routed =
        [](const pb::UnpermuteBackward& op) {
          return Routed{{op.y(), Rows::kSorted}, {op.d_y(), Rows::kSorted}};
        },
    .work = kMovesOperands,
    .profile_name = "combine_backward",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::ExpertAllToAll> kExpertAllToAllOp = {
    .traits = {kExpertAllToAll, CostClass::kCommunication, kNoWeightRole, kNeverTap},
    .check = CheckAllToAll,
    .routed =
        [](const pb::ExpertAllToAll& op) {
          if (op.combine()) return Routed{{op.x(), Rows::kExpert}, {op.out(), Rows::kCombined}};
          return Routed{{op.x(), Rows::kSorted}, {op.out(), Rows::kExpert}};
        },
    .work = kMovesOperands,
    .profile_name = "exchange_rows",
    .sizes = AllToAllSizes,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Regroup> kRegroupOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::Regroup& op, const Checker& c) {
          CheckAllOffsets(op, c);
          c.Is(op.out(), c.Float(op.x()));
        },
    .routed =
        [](const pb::Regroup& op) { return Routed{{op.x(), Rows::kExpert}, {op.out(), Rows::kExpert}}; },
    .work = kMovesOperands,
    .profile_name = "regroup",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::ExpertOffsets> kExpertOffsetsOp = {
    .traits = kMemoryBoundKernel,
    .check = [](const pb::ExpertOffsets& op,
                const Checker& c) { c.Is(op.out(), {pb::I32, 1, CheckAllOffsets(op, c) + 1}); },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "expert_offsets",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::PlaceArrivals> kPlaceArrivalsOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::PlaceArrivals& op, const Checker& c) {
          const Dims pairs = c.Typed(op.all_rows(), pb::I32);
          c.Require(Divides(c.Members(pb::EXPERT_GROUP), pairs.rows), "each member must have as many tokens");
          c.Require(op.chunk_rows() > 0 && static_cast<double>(op.chunk_rows()) <= pairs.elements(),
                    "a chunk has one row at least, and no more than there are pairs");
          c.Require((op.later_rows() == kNoTensor) == (op.later_offsets() == kNoTensor),
                    "later rows come with their offsets");
          const Dims offsets = {pb::I32, 1, CheckAllOffsets(op, c) + 1};
          for (const TensorId id : {op.rows(), op.later_rows()}) c.Is(id, pairs);
          for (const TensorId id : {op.offsets(), op.later_offsets()}) c.Is(id, offsets);
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "place_arrivals",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

}  // namespace mplan::definitions
