// The memory-bound ops between the GEMMs.

#include "schema/fp8_blocks.h"
#include "schema/ops/casts.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

// Checks `x` and `y`, and returns what the result is.
Dims CheckFactors(const auto& op, const Checker& c) {
  const Dims x = c.Float(op.x());
  c.Is(op.y(), {x.dtype, x.rows, c[op.y()].cols == 1 ? 1 : x.cols});
  return x;
}

// Checks an activation's input, and returns what its result is.
Dims CheckActivated(const auto& op, const Checker& c) {
  Dims out = c.Float(op.x());
  if (IsGated(op.function())) {
    c.Require(Divides(2, out.cols), "a gated activation needs an even number of columns");
    out.cols /= 2;
  }
  c.Is(op.used_rows(), {pb::I32, 1, 1});
  return out;
}

std::string ActivationFlavour(const auto& op, TensorId out) {
  return Flavour({{out, "out"},
                  {op.used_rows(), "used_rows"},
                  {op.scale(), "unit"},
                  {CastOf(op).NeedsSquares(), "squares"},
                  {op.amax(), "maximum"},
                  {op.transposed(), "transposed"},
                  {op.function() == pb::GELU, "gelu"},
                  {op.function() == pb::GELU_TANH, "gelu_tanh"},
                  {op.function() == pb::GEGLU, "geglu"},
                  {op.function() == pb::CLAMPED_SWIGLU, "clamped"}});
}

void CheckRowWeights(const auto& op, const Checker& c) {
  c.Is(op.row_weights(), {pb::F32, c[op.x()].rows, 1});
  const Cast cast = CastOf(op);
  c.Require(!cast || (cast.offsets != kNoTensor) == (op.used_rows() != kNoTensor),
            "a fused cast has offsets if the rows are sorted by expert");
  c.Require(!cast || op.row_weights() == kNoTensor || cast.NeedsSquares(),
            "this fused cast takes no weights");
  c.Require(!cast.NeedsSquares() || op.function() == pb::SWIGLU, "only SwiGLU casts in blocks or groups");
}

constexpr auto kActivationWork = [](const auto& op, const Context& c) {
  return OpWork{.bytes = c.OperandBytes(op.transposed_scales())};
};

}  // namespace

constinit const Definition<pb::Add> kAddOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::Add& op, const Checker& c) {
          const Dims x = c.Float(op.x());
          c.Is(op.x_bias(), {x.dtype, 1, x.cols});
          c.DropoutFits(op.dropout(), op.global_positions(), x.rows);
          c.Is(op.residual(), x);
          c.Is(op.out(), x);
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "add",
    .sizes = kByFirstOperand,
    .flavour =
        [](const pb::Add& op, const Context&) {
          return Flavour(
              {{op.x_bias(), "bias"}, {op.global_positions(), "token_ids"}, {op.residual(), "residual"}});
        },
    .support = NoFallback(),
};

constinit const Definition<pb::Multiply> kMultiplyOp = {
    .traits = kMemoryBoundKernel,
    .check = [](const pb::Multiply& op, const Checker& c) { c.Is(op.out(), CheckFactors(op, c)); },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "multiply",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::Multiply& op, const Context&) { return Flavour({{op.sigmoid(), "sigmoid"}}); },
    .support = NoFallback(),
};

constinit const Definition<pb::MultiplyBackward> kMultiplyBackwardOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::MultiplyBackward& op, const Checker& c) {
          const Dims x = CheckFactors(op, c);
          c.Is(op.d_out(), x);
          c.Is(op.d_x(), x);
          c.Is(op.d_y(), c[op.y()]);
        },
    .routed = kNotRouted,
    .work = kMovesOperands,
    .profile_name = "multiply_backward",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::MultiplyBackward& op,
                  const Context&) { return Flavour({{op.sigmoid(), "sigmoid"}}); },
    .support = NoFallback(),
};

constinit const Definition<pb::Activation> kActivationOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::Activation& op, const Checker& c) {
          CheckResult(c, CastOf(op), CheckActivated(op, c));
          CheckRowWeights(op, c);
        },
    .routed =
        [](const pb::Activation& op) {
          if (op.used_rows() == kNoTensor) return Routed();
          return WithResults({{op.x(), Rows::kExpert}, {op.out(), Rows::kExpert}}, CastOf(op));
        },
    .work = kActivationWork,
    .profile_name = "activation",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::Activation& op, const Context&) { return ActivationFlavour(op, op.out()); },
    .support = {[](const pb::Activation& op, const Context& c) {
                  if (!CastOf(op)) return std::string();
                  const double cols = c[op.x()].cols / (IsGated(op.function()) ? 2 : 1);
                  return FirstReason(
                      {CastReason(c, {op.x(), op.out(), op.transposed()}),
                       Unless(FormatOf(CastOf(op), c) == pb::E4M3 && Divides(8, cols),
                              "a fused activation writes only E4M3, in whole multiples of 8 columns")});
                },
                kWorksInFp32},
};

constinit const Definition<pb::ActivationBackward> kActivationBackwardOp = {
    .traits = kMemoryBoundKernel,
    .check =
        [](const pb::ActivationBackward& op, const Checker& c) {
          c.Is(op.d_out(), CheckActivated(op, c));
          CheckResult(c, CastOf(op), c[op.x()]);
          CheckRowWeights(op, c);
          c.Require((op.row_weights() == kNoTensor) == (op.d_row_weights() == kNoTensor),
                    "weights come with their gradient");
          c.Is(op.d_row_weights(), c[op.row_weights()]);
        },
    .routed =
        [](const pb::ActivationBackward& op) {
          if (op.used_rows() == kNoTensor) return Routed();
          return WithResults(
              {{op.x(), Rows::kExpert}, {op.d_out(), Rows::kExpert}, {op.d_x(), Rows::kExpert}}, CastOf(op));
        },
    .work = kActivationWork,
    .profile_name = "activation_backward",
    .sizes = kByFirstOperand,
    .flavour = [](const pb::ActivationBackward& op,
                  const Context&) { return ActivationFlavour(op, kNoTensor); },
    .support = {[](const pb::ActivationBackward& op, const Context& c) {
                  if (!CastOf(op)) return std::string();
                  const bool fits = CastOf(op).IsBlockwise() ? Divides(kFp8Block, c[op.d_out()].cols)
                                                             : c[op.d_x()].dtype == pb::E5M2;
                  return FirstReason(
                      {CastReason(c, {op.x(), op.d_out(), op.d_x(), op.transposed()}),
                       Unless(fits,
                              "a fused activation's gradient is written only in E5M2, or in whole blocks")});
                },
                kWorksInFp32},
};

}  // namespace mplan::definitions
