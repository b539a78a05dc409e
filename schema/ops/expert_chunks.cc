// The experts' whole MLP, chunk by chunk.

#include <algorithm>

#include "schema/kernel_limits.h"
#include "schema/operands.h"
#include "schema/ops/casts.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

// What the tokens are once they have been widened.
Dims TokensOf(const auto& op, const Context& c) {
  return {c[op.in_matrices()].dtype, c[op.x()].rows, c[op.x()].cols};
}

void CheckTokens(const Checker& c, TensorId id, TensorId scale, const Dims& wide) {
  CheckTokenScale(c, id, scale);
  c.Require(scale == kNoTensor || wide.dtype == pb::BF16, "FP8 tokens meet weights of bf16");
  c.Is(id, {scale != kNoTensor ? c[id].dtype : wide.dtype, wide.rows, wide.cols});
}

void CheckInputs(const auto& op, const Checker& c) {
  c.Float(op.in_matrices());
  const Dims x = TokensOf(op, c);
  CheckTokens(c, op.x(), op.x_scale(), x);
  const double groups = Groups(op, c);
  const double width = c[op.out_matrices()].cols;
  const double wide = (IsGated(op.function()) ? 2 : 1) * width;
  c.Is(op.rows(), {pb::I32, x.rows, c[op.rows()].cols});
  c.Is(op.offsets(), {pb::I32, 1, groups + 1});
  c.Is(op.weights(), {pb::F32, x.rows, c[op.rows()].cols});
  c.Is(op.in_matrices(), {x.dtype, groups * wide, x.cols});
  c.Is(op.in_bias(), {x.dtype, 1, groups * wide});
  c.Is(op.out_matrices(), {x.dtype, groups * x.cols, width});
  c.Is(op.out_bias(), {x.dtype, 1, groups * x.cols});
  c.Require(op.chunk_rows() > 0 && static_cast<double>(op.chunk_rows()) <= c[op.rows()].elements() &&
                op.workspace() != kNoTensor,
            "it needs a workspace, and a chunk of one row at least and no more than there are pairs");
}

void CheckBackward(const pb::ExpertsBackward& op, const Checker& c) {
  CheckInputs(op, c);
  CheckTokens(c, op.d_out(), op.d_out_scale(), TokensOf(op, c));
  c.Is(op.d_x(), TokensOf(op, c));
  c.Is(op.d_weights(), c[op.weights()]);
  for (const auto& [weight, gradient] :
       {std::pair(op.in_matrices(), op.d_in_matrices()), std::pair(op.in_bias(), op.d_in_bias()),
        std::pair(op.out_matrices(), op.d_out_matrices()), std::pair(op.out_bias(), op.d_out_bias())}) {
    c.Require((weight == kNoTensor) == (gradient == kNoTensor), "a bias comes with its gradient");
    c.Is(gradient, {pb::F32, c[weight].rows, c[weight].cols});
  }
}

// A plan's op gets the rows beyond a first chunk.
double ExpectedRows(const auto& op, const Context& c) {
  if (op.chunk_rows() == 0) return c[op.rows()].elements();
  return std::max(0.0, BusiestExpertRows(c.plan()) - static_cast<double>(op.chunk_rows()));
}

double Parameters(const auto& op, const Context& c) {
  return c[op.in_matrices()].elements() + c[op.out_matrices()].elements();
}

// Of so many passes through both GEMMs, with what is written and read around each.
OpWork WorkOfPasses(const auto& op, const Context& c, double passes) {
  const double rows = ExpectedRows(op, c);
  const Dims x = TokensOf(op, c);
  const double each_row = 8 * x.cols + 6 * c[op.out_matrices()].cols;
  return {.flops = passes * 2 * rows * Parameters(op, c) / Groups(op, c),
          .bytes = c.Bytes(op.offsets()) + passes * static_cast<double>(ElementBytes(x.dtype)) *
                                               (rows * each_row + (rows > 0 ? Parameters(op, c) : 0))};
}

// As one grouped GEMM of as many FLOPs.
constexpr auto kAsOneGemm = [](const auto& op, const Context& c, const OpWork& work) {
  const double rows = ExpectedRows(op, c);
  if (rows == 0) return Sizes{.rows = 1, .cols = 1, .depth = 1, .bytes = work.bytes};
  const double hidden = c[op.x()].cols;
  return Sizes{.groups = Groups(op, c),
               .rows = rows / Groups(op, c),
               .cols = work.flops / (2 * rows * hidden),
               .depth = hidden,
               .bytes = work.bytes};
};

// In the words of the first chunk's GEMMs, which fall back with it.
constexpr auto kReason = [](const auto& op, const Context& c) {
  const Dims x = c[op.x()];
  const double width = c[op.out_matrices()].cols;
  return FirstReason(
      {Unless(x.dtype != pb::F32, "grouped GEMMs take bf16 or fp16, not fp32"),
       Unless(Divides(8, width) && Divides(8, x.cols),
              "grouped GEMMs take widths that are multiples of 8, not {} and {}", width, x.cols),
       Unless(c.AreAligned(
                  {op.x(), op.in_matrices(), op.in_bias(), op.out_matrices(), op.out_bias(), op.workspace()}),
              "grouped GEMMs take tensors that start at a multiple of {} bytes", gpu::kOperandAlignment)});
};

// fp32 values of one expert, which every token may choose, and as much slack.
constexpr auto kWorksOnOneExpert = [](const auto& op, const Context& c) {
  const Dims x = c[op.x()];
  return 2 *
         (x.rows * (5 * x.cols + 10 * c[op.out_matrices()].cols) + 2 * Parameters(op, c) / Groups(op, c) +
          4 * c[op.rows()].elements()) *
         sizeof(float);
};

}  // namespace

constinit const Definition<pb::Experts> kExpertsOp = {
    .traits = {kKernel, CostClass::kGroupedGemm, kNoWeightRole, kNeverTap},
    .check =
        [](const pb::Experts& op, const Checker& c) {
          CheckInputs(op, c);
          for (const TensorId id : {op.addend(), op.out()}) c.Is(id, TokensOf(op, c));
        },
    .routed = kNotRouted,
    .work = [](const pb::Experts& op, const Context& c) { return WorkOfPasses(op, c, 1); },
    .profile_name = "experts",
    .sizes = kAsOneGemm,
    .flavour = kPlain,
    .support = {kReason, kWorksOnOneExpert},
};

constinit const Definition<pb::ExpertsBackward> kExpertsBackwardOp = {
    .traits = {kKernel, CostClass::kGroupedGemm, kSumsGradient, kNeverTap},
    .check = CheckBackward,
    .routed = kNotRouted,
    // Whatever the rows, it starts its results at zero.
    .work =
        [](const pb::ExpertsBackward& op, const Context& c) {
          OpWork work = WorkOfPasses(op, c, 3);
          work.bytes += c.Bytes(op.d_x()) + (c.accumulates() ? 0 : Parameters(op, c) * sizeof(float));
          return work;
        },
    .profile_name = "experts_backward",
    .sizes = kAsOneGemm,
    .flavour = kPlain,
    .support = {kReason, kWorksOnOneExpert},
};

}  // namespace mplan::definitions
