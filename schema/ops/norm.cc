// RMSNorm and LayerNorm, of whole rows and of each query and key head.

#include "schema/kernel_limits.h"
#include "schema/ops/casts.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

void CheckRowMeans(const auto& op, const Checker& c, TensorId means) {
  c.Is(means, {pb::F32, c[op.x()].rows, 1});
  c.Require(means == kNoTensor || !op.layer_norm(), "only an RMSNorm may have split columns");
}

void CheckNorm(const pb::Norm& op, const Checker& c) {
  const Dims x = c.Float(op.x());
  for (const TensorId id : {op.x_bias(), op.weight(), op.bias()}) c.Is(id, {x.dtype, 1, x.cols});
  for (const TensorId id : {op.residual(), op.sum()}) c.Is(id, x);
  c.DropoutFits(op.dropout(), op.global_positions(), x.rows);
  const bool adds = op.x_bias() != kNoTensor || op.residual() != kNoTensor || op.dropout().probability() > 0;
  c.Require(!adds || op.sum() != kNoTensor, "a norm that adds must store its `sum`");
  c.Is(op.stats(), {pb::F32, x.rows, 2});
  CheckRowMeans(op, c, op.mean_squares());
  CheckResult(c, CastOf(op), x);
}

constexpr auto kRowsReason = [](const auto& op, const Context& c) {
  const double cols = c[op.x()].cols;
  return Unless(cols <= gpu::kMaxNormCols, "the fused norms take at most {} columns, not {}",
                gpu::kMaxNormCols, cols);
};

std::string NormReason(const pb::Norm& op, const Context& c) {
  if (op.scale() == kNoTensor) return kRowsReason(op, c);
  return FirstReason(
      {kRowsReason(op, c),
       CastReason(c, {op.x(), op.x_bias(), op.residual(), op.sum(), op.weight(), op.bias(), op.out()}),
       Unless(c[op.out()].dtype == pb::E4M3, "a fused norm writes only E4M3")});
}

double NormedHeads(const pb::HeadNormShape& shape) {
  return static_cast<double>(shape.query_heads()) + shape.key_heads();
}

// For one kind of head: its weight and bias, or their gradients.
void CheckHeadVectors(const Checker& c, uint32_t heads, TensorId weight, TensorId bias, const Dims& vector) {
  c.Require(heads > 0 ? weight != kNoTensor : weight == kNoTensor && bias == kNoTensor,
            "each kind of head, and no other, must have a weight");
  c.Is(weight, vector);
  c.Is(bias, vector);
}

// Checks the input, and returns what a weight is.
Dims CheckHeads(const auto& op, const Checker& c) {
  const Dims x = c.Float(op.x());
  const double size = op.shape().head_size();
  const double normed = NormedHeads(op.shape()) * size;
  c.Require(normed > 0 && normed <= x.cols, "the heads must lie in `x`");
  c.Require((op.table() == kNoTensor) == (op.positions() == kNoTensor), "RoPE's table comes with positions");
  if (op.table() != kNoTensor) {
    const Dims table = c.Typed(op.table(), pb::F32);
    c.Is(op.positions(), {pb::I32, x.rows, 1});
    c.Require(table.rows >= c.plan().training().seq_length() &&
                  Divides(gpu::kFusedRopeMultiple, table.cols) && table.cols <= size &&
                  c.AreAligned({op.table()}),
              "the table must be aligned, have a row for each position, and turn whole chunks within a head");
  }
  return {x.dtype, 1, size};
}

void CheckHeadNormBackward(const pb::HeadNormBackward& op, const Checker& c) {
  const pb::HeadNormShape& shape = op.shape();
  const Dims weight = CheckHeads(op, c);
  CheckHeadVectors(c, shape.query_heads(), op.query_weight(), kNoTensor, weight);
  CheckHeadVectors(c, shape.key_heads(), op.key_weight(), kNoTensor, weight);
  const Dims gradient = {pb::F32, 1, weight.cols};
  CheckHeadVectors(c, shape.query_heads(), op.d_query_weight(), op.d_query_bias(), gradient);
  CheckHeadVectors(c, shape.key_heads(), op.d_key_weight(), op.d_key_bias(), gradient);
  for (const TensorId id : {op.d_out(), op.d_x()}) c.Is(id, c[op.x()]);
}

std::string HeadsReason(const pb::HeadNormShape& shape) {
  return Unless(shape.head_size() <= gpu::kMaxNormedHeadSize,
                "the QK norm takes heads of at most {} columns, not {}", gpu::kMaxNormedHeadSize,
                shape.head_size());
}

}  // namespace

constinit const Definition<pb::Norm> kNormOp = {
    .traits = kMemoryBoundKernel,
    .check = CheckNorm,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "norm",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::Norm& op, const Context&) {
          return Flavour({{op.x_bias(), "bias"},
                          {op.global_positions(), "token_ids"},
                          {op.residual(), "residual"},
                          {op.sum(), "sum"},
                          {op.bias(), "shift"},
                          {op.scale(), "unit"},
                          {op.amax(), "maximum"}});
        },
    .support = {NormReason, kWorksInFp32},
};

constinit const Definition<pb::NormBackward> kNormBackwardOp = {
    .traits = kMemoryBoundGradient,
    .check =
        [](const pb::NormBackward& op, const Checker& c) {
          const Dims x = c.Float(op.x());
          for (const TensorId id : {op.d_out(), op.addend(), op.d_x()}) c.Is(id, x);
          c.Is(op.weight(), {x.dtype, 1, x.cols});
          c.Is(op.stats(), {pb::F32, x.rows, 2});
          CheckRowMeans(op, c, op.mean_products());
          for (const TensorId id : {op.d_weight(), op.d_bias()}) c.Is(id, {pb::F32, 1, x.cols});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "norm_backward",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::NormBackward& op,
                  const Context&) { return Flavour({{op.addend(), "addend"}, {op.d_bias(), "d_shift"}}); },
    .support = {kRowsReason, kWorksInFp32},
};

constinit const Definition<pb::RowDot> kRowDotOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::RowDot& op, const Checker& c) {
          const Dims x = c.Float(op.x());
          c.Is(op.y(), x);
          c.Is(op.weight(), {x.dtype, 1, x.cols});
          c.Is(op.out(), {pb::F32, x.rows, 1});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "row_dot",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::RowDot& op, const Context&) { return Flavour({{op.weight(), "gain"}}); },
    .support = NoFallback(),
};

constinit const Definition<pb::HeadNorm> kHeadNormOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::HeadNorm& op, const Checker& c) {
          const Dims weight = CheckHeads(op, c);
          CheckHeadVectors(c, op.shape().query_heads(), op.query_weight(), op.query_bias(), weight);
          CheckHeadVectors(c, op.shape().key_heads(), op.key_weight(), op.key_bias(), weight);
          c.Is(op.out(), c[op.x()]);
        },
    .routed = kNotRouted,
    .work = [](const pb::HeadNorm& op,
               const Context& c) { return OpWork{.bytes = c.OperandBytes(op.table())}; },
    .profile_name = "head_norm",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::HeadNorm& op, const Context&) {
          return Flavour({{op.query_weight(), "query_gain"},
                          {op.query_bias(), "query_shift"},
                          {op.key_weight(), "key_gain"},
                          {op.key_bias(), "key_shift"},
                          {op.table(), "rope"}});
        },
    .support = {[](const pb::HeadNorm& op, const Context&) { return HeadsReason(op.shape()); }, kWorksInFp32},
};

constinit const Definition<pb::HeadNormBackward> kHeadNormBackwardOp = {
    .traits = kMemoryBoundGradient,
    .check = CheckHeadNormBackward,
    .routed = kNotRouted,
    .work =
        [](const pb::HeadNormBackward& op, const Context& c) {
          // In place, the columns that only pass through are not touched.
          const double share = NormedHeads(op.shape()) * op.shape().head_size() / c[op.x()].cols;
          return OpWork{.bytes = c.OperandBytes(op.table()) * share};
        },
    .profile_name = "head_norm_backward",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::HeadNormBackward& op, const Context&) {
          return Flavour({{op.query_weight(), "query_gain"},
                          {op.key_weight(), "key_gain"},
                          {op.d_query_weight(), "d_query_gain"},
                          {op.d_query_bias(), "d_query_shift"},
                          {op.d_key_weight(), "d_key_gain"},
                          {op.d_key_bias(), "d_key_shift"},
                          {op.table(), "rope"}});
        },
    .support = {[](const pb::HeadNormBackward& op, const Context&) { return HeadsReason(op.shape()); },
                kWorksInFp32},
};

}  // namespace mplan::definitions
