// The ops that bring in a micro-batch and look up its embeddings.

#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

// Checks the samples, and returns how many of their tokens a member has.
double OwnTokens(const Checker& c, TensorId samples, pb::Axis context_axis) {
  const Dims all = c.Typed(samples, pb::I32);
  const double members = c.Members(context_axis);
  c.Require(members == 1 || Divides(2 * members, all.cols - 1),
            "each context rank needs two equal pieces of a sequence");
  return all.rows * (all.cols - 1) / members;
}

// `table` and `rows` are an Embed's table and result, or their gradients.
void CheckLookup(const auto& op, const Checker& c, const Dims& table, const Dims& rows) {
  c.Is(op.ids(), {pb::I32, rows.rows, 1});
  c.Require(table.cols == rows.cols, "the table and its rows must be equally wide");
  c.Require(!op.has_pad_token() || op.pad_token() < table.rows * c.Members(op.vocab_axis()),
            "the pad token must lie in the table");
}

}  // namespace

constinit const Definition<pb::FetchBatch> kFetchBatchOp = {
    .traits = {kFetch, CostClass::kMemoryBound, kNoWeightRole, kNeverTap},
    .check =
        [](const pb::FetchBatch& op, const Checker& c) {
          const double samples = c.plan().training().micro_batch();
          c.Is(op.samples(), {pb::I32, samples, c.plan().training().seq_length() + 1.0});
          c.Is(op.sample_ids(), {pb::I64, samples, 1});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "fetch_batch",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::SplitBatch> kSplitBatchOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::SplitBatch& op, const Checker& c) {
          const double tokens = OwnTokens(c, op.samples(), op.context_axis());
          c.Is(op.sample_ids(), {pb::I64, c[op.samples()].rows, 1});
          for (const TensorId id : {op.tokens(), op.labels(), op.positions()}) c.Is(id, {pb::I32, tokens, 1});
          c.Is(op.global_positions(), {pb::I64, tokens, 1});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "split_batch",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::FindDocuments> kFindDocumentsOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::FindDocuments& op, const Checker& c) {
          const double tokens = OwnTokens(c, op.samples(), op.context_axis());
          c.Is(op.positions(), {pb::I32, tokens, 1});
          c.Is(op.ends(), {pb::F32, tokens, 1});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "find_documents",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::ShiftBatch> kShiftBatchOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::ShiftBatch& op, const Checker& c) {
          const double tokens = OwnTokens(c, op.samples(), op.context_axis());
          for (const TensorId id : {op.tokens(), op.labels()}) c.Is(id, {pb::I32, tokens, 1});
          c.Is(op.ignored(), {pb::F32, tokens, 1});
          c.Require(op.distance() < c[op.samples()].cols, "the shift must stay within a sample");
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "shift_batch",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

// A lookup touches few of its table's rows.
constinit const Definition<pb::Embed> kEmbedOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::Embed& op, const Checker& c) {
          const Dims table = c.Float(op.table());
          CheckLookup(op, c, table, c.Typed(op.out(), table.dtype));
          c.Is(op.addend(), c[op.out()]);
        },
    .routed = kNotRouted,
    .work = [](const pb::Embed& op,
               const Context& c) { return OpWork{.bytes = c.OperandBytes(/*except=*/op.table())}; },
    .profile_name = "embed",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::Embed& op, const Context&) { return Flavour({{op.addend(), "addend"}}); },
    .support = NoFallback(),
};

constinit const Definition<pb::EmbedBackward> kEmbedBackwardOp = {
    .traits = kMemoryBoundGradient,
    .check =
        [](const pb::EmbedBackward& op, const Checker& c) {
          CheckLookup(op, c, c.Typed(op.d_table(), pb::F32), c.Float(op.d_out()));
        },
    .routed = kNotRouted,
    .work = [](const pb::EmbedBackward& op,
               const Context& c) { return OpWork{.bytes = c.OperandBytes(/*except=*/op.d_table())}; },
    .profile_name = "embed_backward",
    .sizes =
        [](const pb::EmbedBackward& op, const Context& c, const OpWork& work) {
          Sizes sizes = SizesOfFirstOperand(c, work);
          // The first micro-batch clears the whole table.
          if (!c.accumulates()) sizes.bytes += c.Bytes(op.d_table());
          return sizes;
        },
    .flavour = [](const pb::EmbedBackward&, const Context& c) { return Flavour({{c.accumulates(), "add"}}); },
    .support = NoFallback(),
};

}  // namespace mplan::definitions
