// The ops that write constants or move values, within a rank and between ranks.

#include <algorithm>

#include "schema/measurement.h"
#include "schema/ops/definition.h"
#include "schema/rank.h"

namespace mplan::definitions {
namespace {

// 0 unless they cover the tensor exactly.
double Tiles(const pb::Copy& op, const Dims& dims) {
  const auto rows = static_cast<double>(op.tile_rows());
  const auto cols = static_cast<double>(op.tile_cols());
  return Divides(rows, dims.rows) && Divides(cols, dims.cols) ? dims.rows / rows * (dims.cols / cols) : 0;
}

void CheckCopy(const pb::Copy& op, const Checker& c) {
  const Dims x = c[op.x()];
  const Dims out = c.Typed(op.out(), x.dtype);
  if (op.sources().empty()) {
    c.Is(op.out(), x);
  } else if (Tiles(op, out) != op.sources_size() || std::ranges::max(op.sources()) >= Tiles(op, x)) {
    c.Refuse("copies outside its tensors");
  }
}

void CheckSides(const Checker& c, const Dims& whole, TensorId left, TensorId right, double left_cols) {
  c.Is(left, {whole.dtype, whole.rows, left_cols});
  c.Is(right, {whole.dtype, whole.rows, whole.cols - left_cols});
}

void CheckCollective(const pb::Collective& op, const Checker& c) {
  const Dims x = c[op.x()];
  const Dims out = c.Typed(op.out(), x.dtype);
  const double members = c.Members(op.axis());
  const bool gathers = op.kind() == pb::Collective::ALL_GATHER;
  const bool scatters = op.kind() == pb::Collective::REDUCE_SCATTER;
  if (x.elements() * (gathers ? members : 1) != out.elements() * (scatters ? members : 1) ||
      (op.kind() == pb::Collective::ALL_TO_ALL && !Divides(members, x.elements())))
    c.Refuse(fmt::format("has operands that do not fit a {} group of {}", AxisName(op.axis()), members));
  c.Require(!IsFp8(x.dtype) || gathers, "FP8 values can only be gathered");
  c.Require(!op.by_copy_engines() || (gathers && (op.axis() == pb::TENSOR || op.axis() == pb::EXPERT_GROUP)),
            "copy engines only gather, and only over the tensor ranks or the expert group");
  c.Require(op.chunks() <= 1 || ((gathers || scatters) && !op.by_copy_engines() &&
                                 Divides(op.chunks(), std::min(x.elements(), out.elements()))),
            "its operands are not whole chunks of a gather or a scatter");
  c.Require(!op.takes_maximum() || (op.kind() == pb::Collective::ALL_REDUCE && x.dtype == pb::F32),
            "only an all-reduce of fp32 takes a maximum");
}

// Those of the copies that stand in for it in a rehearsal. Weights and gradients stay where they are.
Sizes CollectiveSizes(const pb::Collective& op, const Context& c, const OpWork& /*work*/) {
  return {.groups = c.Members(op.axis()),
          .rows = c[op.x()].rows,
          .cols = c[op.x()].cols,
          .bytes = c.op().when() == pb::Op::ALWAYS && !op.by_copy_engines() ? 2 * c.Bytes(op.out()) : 0};
}

void CheckTransfer(const pb::Transfer& op, const Checker& c) {
  const double stages = c.Members(pb::PIPELINE);
  if (stages == 1 || op.peer() >= stages) c.Refuse("names no peer");
  if (c.op().when() != pb::Op::ALWAYS || (op.sent() == kNoTensor) == (op.received() == kNoTensor))
    c.Refuse("is not one message in a block of its own");
}

}  // namespace

constinit const Definition<pb::Zero> kZeroOp = {
    .traits = kMemoryBoundKernel,
    .check = [](const pb::Zero&, const Checker&) { /* Any tensor can be cleared. */ },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "zero",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Fill> kFillOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::Fill& op, const Checker& c) {
          c.Float(op.out());
          c.Require(!op.values().empty(), "it has no values");
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "fill",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Copy> kCopyOp = {
    .traits = {kKernel, CostClass::kMemoryBound, kNoWeightRole, kMayTap},
    .check = CheckCopy,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "copy",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Split> kSplitOp = {
    .traits = {kCompilerOnly, CostClass::kMemoryBound, kNoWeightRole, kNeverTap},
    .check =
        [](const pb::Split& op, const Checker& c) {
          CheckSides(c, c[op.x()], op.left(), op.right(), static_cast<double>(op.left_cols()));
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "split",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Concat> kConcatOp = {
    .traits = {kCompilerOnly, CostClass::kMemoryBound, kNoWeightRole, kNeverTap},
    .check = [](const pb::Concat& op,
                const Checker& c) { CheckSides(c, c[op.out()], op.left(), op.right(), c[op.left()].cols); },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "concat",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

constinit const Definition<pb::Collective> kCollectiveOp = {
    .traits = {kCollective, CostClass::kCommunication, kNoWeightRole, kMayTap},
    .check = CheckCollective,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "collective",
    .sizes = CollectiveSizes,
    .flavour =
        [](const pb::Collective& op, const Context&) {
          return Flavour({{true, CollectiveName(op.kind())}, {true, AxisName(op.axis())}});
        },
    .support = NoFallback(),
};

constinit const Definition<pb::Transfer> kTransferOp = {
    .traits = {kTransfer, CostClass::kCommunication, kNoWeightRole, kNeverTap},
    .check = CheckTransfer,
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "transfer",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::Transfer& op,
                  const Context&) { return Flavour({{op.sent(), "sent"}, {op.received(), "received"}}); },
    .support = NoFallback(),
};

}  // namespace mplan::definitions
