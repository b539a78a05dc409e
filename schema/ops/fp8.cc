// The casts to FP8, and their scales.

#include <algorithm>

#include "schema/fp8_blocks.h"
#include "schema/fp8_scale.h"
#include "schema/ops/casts.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

double Blocks(double length) { return std::ceil(length / kFp8Block); }

// Checks the results of a cast or a transposition of `source`.
void CheckLayouts(const Checker& c, const Cast& cast, const Dims& source) {
  const double groups = cast.offsets != kNoTensor ? c[cast.offsets].cols - 1 : 0;
  const auto matrices = static_cast<double>(cast.matrices);
  c.Is(cast.offsets, {pb::I32, 1, std::max(groups, 1.0) + 1});
  c.Require(matrices == 0 || (groups == 0 && Divides(matrices, source.rows)),
            "a weight's matrices must be of one size, and have no offsets");
  const CastLayout layout = {static_cast<int64_t>(source.rows), static_cast<int64_t>(source.cols),
                             static_cast<int64_t>(groups), cast.matrices};
  const auto has_sides = [&c](TensorId id, pb::DType dtype, Sides sides) {
    c.Is(id, {dtype, static_cast<double>(sides.rows), static_cast<double>(sides.cols)});
  };
  c.Is(cast.out, source);
  has_sides(cast.transposed, source.dtype, layout.Transposed());
  if (!cast.IsBlockwise()) return;
  c.Require(source.dtype == pb::E4M3 && cast.scale == kNoTensor && cast.amax == kNoTensor &&
                (cast.out == kNoTensor) == (cast.out_scales == kNoTensor) &&
                (cast.transposed == kNoTensor) == (cast.transposed_scales == kNoTensor),
            "a blockwise cast is to E4M3, and each layout has its own scales and no others");
  has_sides(cast.out_scales, pb::F32, layout.Scales());
  has_sides(cast.transposed_scales, pb::F32, layout.TransposedScales());
}

void CheckTranspose(const pb::Transpose& op, const Checker& c) {
  Dims x = c[op.x()];
  if (!IsFp8(x.dtype)) c.RefuseOperand(op.x(), "FP8");
  c.Require((op.x_scales() == kNoTensor) == (op.out_scales() == kNoTensor),
            "both sides have scales, or none");
  const double each = x.rows / std::max<double>(op.matrices(), 1);
  c.Is(op.x_scales(), {pb::F32, op.matrices() > 0 ? op.matrices() * Blocks(each) : x.rows, Blocks(x.cols)});
  if (op.tokens() != kNoTensor) {
    c.Require(op.offsets() != kNoTensor, "tokens come with their offsets");
    x.rows = c[op.tokens()].rows;
    c.Is(op.tokens(), {pb::I32, x.rows, 1});
  }
  CheckLayouts(c, CastOf(op), x);
}

}  // namespace

pb::DType FormatOf(const Cast& cast, const Context& c) {
  return c[cast.out != kNoTensor ? cast.out : cast.transposed].dtype;
}

void CheckResult(const Checker& c, const Cast& cast, const Dims& uncast) {
  if (!cast) {
    c.Require(cast.out != kNoTensor && cast.transposed == kNoTensor && cast.amax == kNoTensor &&
                  !cast.NeedsSquares(),
              "without a scale, an op has one result and no amax");
    c.Is(cast.out, uncast);
    return;
  }
  const pb::DType format = FormatOf(cast, c);
  c.Require(uncast.dtype == pb::BF16 && IsFp8(format), "a cast must be from bf16 to FP8");
  if (!cast.IsBlockwise()) c.IsFp8Scale(cast.scale);
  c.IsScalar(cast.amax);
  CheckLayouts(c, cast, {format, uncast.rows, uncast.cols});
}

Routed WithResults(Routed routed, const Cast& cast) {
  if (cast.offsets == kNoTensor) return routed;
  routed.insert(routed.end(), {{cast.out, Rows::kExpert},
                               {cast.out_scales, Rows::kExpert},
                               {cast.transposed, Rows::kExpert, /*is_transposed=*/true}});
  return routed;
}

std::string CastReason(const Context& c, std::initializer_list<TensorId> operands) {
  const bool whole = std::ranges::all_of(operands, [&c](TensorId id) { return Divides(8, c[id].cols); });
  return Unless(whole && c.AreAligned(operands),
                "the FP8 casts take only aligned rows of whole multiples of 8 columns");
}

void CheckTokenScale(const Checker& c, TensorId x, TensorId scale) {
  c.Require(IsFp8(c[x].dtype) == (scale != kNoTensor), "an FP8 operand, and no other, must have a scale");
  if (c[scale].elements() != 1) c.Is(scale, {pb::F32, c[x].rows, Blocks(c[x].cols)});
  c.Typed(scale, pb::F32);
}

void CheckFp8Operands(const Checker& c, const Fp8Operands& operands) {
  const auto& [a, b, a_scale, b_scale, scaling, matrices] = operands;
  if (!IsFp8(c[a].dtype)) {
    c.Require(a_scale == kNoTensor && b_scale == kNoTensor && scaling == pb::PER_TENSOR,
              "only an FP8 GEMM has scales");
    return;
  }
  if (!IsFp8(c[b].dtype)) c.RefuseOperand(b, "FP8");
  if (scaling == pb::PER_TENSOR) {
    c.IsFp8Scale(a_scale);
    c.IsFp8Scale(b_scale);
    return;
  }
  c.Require(a_scale != kNoTensor && b_scale != kNoTensor, "an FP8 operand must have a scale");
  for (const TensorId id : {a, b}) c.Typed(id, pb::E4M3);
  const double depth = Blocks(c[a].cols);
  const bool of_rows = scaling == pb::ROW_BLOCKS;
  c.Is(a_scale, of_rows ? Dims{pb::F32, c[a].rows, depth} : Dims{pb::F32, depth, c[a].rows});
  c.Is(b_scale, of_rows ? Dims{pb::F32, matrices * Blocks(c[b].rows / matrices), depth}
                        : Dims{pb::F32, depth, c[b].rows});
}

constinit const Definition<pb::Quantize> kQuantizeOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::Quantize& op, const Checker& c) {
          c.Require(static_cast<bool>(CastOf(op)), "a cast must have a scale");
          CheckResult(c, CastOf(op), c[op.x()]);
        },
    .routed =
        [](const pb::Quantize& op) {
          return WithResults({{op.offsets() != kNoTensor ? op.x() : kNoTensor, Rows::kExpert}}, CastOf(op));
        },
    .work = [](const pb::Quantize& op,
               const Context& c) { return OpWork{.bytes = c.OperandBytes(op.transposed_scales())}; },
    .profile_name = "quantize",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::Quantize& op, const Context&) {
          return Flavour({{op.amax(), "maximum"},
                          {op.out(), "out"},
                          {op.transposed(), "transposed"},
                          {CastOf(op).NeedsSquares(), "squares"}});
        },
    .support = {[](const pb::Quantize& op, const Context& c) {
                  return CastReason(c, {op.x(), op.out(), op.transposed()});
                },
                kWorksInFp32},
};

constinit const Definition<pb::Transpose> kTransposeOp = {
    .traits = kMemoryBoundKernel,
    .check = CheckTranspose,
    .routed =
        [](const pb::Transpose& op) {
          if (op.offsets() == kNoTensor) return Routed();
          return WithResults({{op.tokens() != kNoTensor ? op.tokens() : op.x(), Rows::kExpert}}, CastOf(op));
        },
    .work =
        [](const pb::Transpose& op, const Context& c) {
          return OpWork{.bytes = c.OperandBytes(op.out_scales()) - c.BytesOfIdleTokens(op.x(), op.tokens())};
        },
    .profile_name = "transpose",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::Transpose& op, const Context&) {
          return Flavour({{CastOf(op).NeedsSquares(), "squares"}, {op.tokens(), "gather"}});
        },
    .support = {[](const pb::Transpose& op, const Context& c) { return CastReason(c, {op.x(), op.out()}); },
                kWorksInFp32},
};

constinit const Definition<pb::UpdateScales> kUpdateScalesOp = {
    .traits = kMemoryBoundKernel,
    .check = [](const pb::UpdateScales& op,
                const Checker& c) { c.Is(op.scales(), {pb::F32, c[op.scales()].rows, kFp8ScaleFloats}); },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "update_scales",
    .sizes = kByFirstOperand,
    .flavour = kPlain,
    .support = NoFallback(),
};

}  // namespace mplan::definitions
