// Sums over rows, sums of squares, and checksums.

#include "schema/ops/definition.h"

namespace mplan::definitions {

constinit const Definition<pb::ColumnSum> kColumnSumOp = {
    .traits = kMemoryBoundGradient,
    .check = [](const pb::ColumnSum& op,
                const Checker& c) { c.Is(op.out(), {pb::F32, 1, c.Float(op.x()).cols}); },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "column_sum",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::SumSquares> kSumSquaresOp = {
    .traits = {kKernel, CostClass::kOptimizer, kMeasuresGradient, kNeverTap},
    .check =
        [](const pb::SumSquares& op, const Checker& c) {
          const Dims x = c.Float(op.x());
          c.Is(op.x(), {x.dtype, 1, x.cols});
          c.IsScalar(op.out());
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "sum_squares",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Checksum> kChecksumOp = {
    .traits = {kKernel, CostClass::kOptimizer, kNoWeightRole, kNeverTap},
    .check =
        [](const pb::Checksum& op, const Checker& c) {
          if (c[op.x()].dtype == pb::I16) {
            c.Is(op.x(), {pb::I16, 1, c[op.x()].cols});
          } else {
            c.Float(op.x());
          }
          c.Is(op.out(), {pb::I64, 1, 2});
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "checksum",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

}  // namespace mplan::definitions
