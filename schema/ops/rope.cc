// Rotary position embeddings.

#include "schema/ops/casts.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

void CheckRope(const pb::Rope& op, const Checker& c) {
  const Dims x = c.Float(op.x());
  const Dims table = c.Typed(op.table(), pb::F32);
  c.Is(op.positions(), {pb::I32, x.rows, 1});
  c.Require(table.rows >= c.plan().training().seq_length(), "the table must have a row for each position");
  c.Require(Divides(2, table.cols) && table.cols <= op.head_size(),
            "the table must rotate pairs within a head");
  c.Require(static_cast<double>(op.heads()) * op.head_size() <= x.cols, "the heads must lie in `x`");
  CheckResult(c, CastOf(op), x);
}

// The table stays in the cache. In place, the columns that only pass through are not touched.
OpWork RopeWork(const pb::Rope& op, const Context& c) {
  const double share = op.scale() != kNoTensor ? 1 : op.heads() * c[op.table()].cols / c[op.x()].cols;
  return {.bytes = c.OperandBytes(/*except=*/op.table()) * share};
}

std::string RopeReason(const pb::Rope& op, const Context& c) {
  if (op.scale() == kNoTensor) return "";
  const double size = c[op.table()].cols;
  const bool whole_heads = op.head_size() == size && Divides(16, size) && Divides(size, c[op.x()].cols);
  return FirstReason(
      {CastReason(c, {op.x(), op.table(), op.out(), op.transposed()}),
       Unless(whole_heads && FormatOf(CastOf(op), c) == pb::E5M2,
              "a fused RoPE writes only E5M2, and turns whole heads of a multiple of 16 columns")});
}

}  // namespace

constinit const Definition<pb::RopeTable> kRopeTableOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::RopeTable& op, const Checker& c) {
          c.Is(op.out(), {pb::F32, c[op.out()].rows, 2.0 * op.frequencies_size()});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "rope_table",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Rope> kRopeOp = {
    .traits = kMemoryBoundKernel,
    .check = CheckRope,
    .routed = kNotRouted,
    .work = RopeWork,
    .profile_name = "rope",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::Rope& op, const Context&) {
          return Flavour({{op.scale(), "unit"}, {op.amax(), "maximum"}, {op.transposed(), "transposed"}});
        },
    .support = {RopeReason, kWorksInFp32},
};

}  // namespace mplan::definitions
