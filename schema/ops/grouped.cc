// The experts' GEMMs, alone and fused with SwiGLU.

#include "schema/fp8_blocks.h"
#include "schema/fp8_scale.h"
#include "schema/fused_gemm.h"
#include "schema/kernel_limits.h"
#include "schema/ops/casts.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

// An operand with a row for each sorted row. With `tokens`, it has one for each token instead.
struct Sorted {
  TensorId values = kNoTensor;
  TensorId tokens = kNoTensor;
  bool is_transposed = false;

  RoutedOperand AsRouted() const {
    return {tokens != kNoTensor ? tokens : values, Rows::kExpert, is_transposed};
  }
  double Width(const Context& c) const { return is_transposed ? c[values].rows : c[values].cols; }
  double Bound(const Context& c) const { return is_transposed ? c[values].cols : c[AsRouted().tensor].rows; }
  double Used(const Context& c) const { return c.UsedRows(AsRouted().tensor); }
};

// The operands of the experts' linear layer, in any direction. Some may be gradients.
struct GroupedLayer {
  Sorted inputs;
  Sorted outputs;
  TensorId matrices = kNoTensor;
  TensorId bias = kNoTensor;
};

GroupedLayer LayerOf(const pb::GroupedGemm& op) {
  const Sorted x = {op.x(), op.tokens()};
  if (op.backward()) return {{op.out()}, x, op.matrices(), op.bias()};
  return {x, {op.out()}, op.matrices(), op.bias()};
}

GroupedLayer LayerOf(const pb::GroupedWeightGradient& op) {
  const bool in_fp8 = op.x_scale() != kNoTensor;
  return {
      {op.x(), op.x_tokens(), in_fp8}, {op.d_out(), op.d_out_tokens(), in_fp8}, op.d_matrices(), op.d_bias()};
}

void CheckLayer(const auto& op, const Checker& c, pb::DType of_matrices, pb::DType of_bias) {
  const auto [inputs, outputs, matrices, bias] = LayerOf(op);
  const double groups = Groups(op, c);
  c.Is(op.offsets(), {pb::I32, 1, std::max(groups, 1.0) + 1});
  c.Require(inputs.Bound(c) == outputs.Bound(c), "its inputs and outputs must have as many rows");
  for (const TensorId tokens : {inputs.tokens, outputs.tokens}) c.Is(tokens, {pb::I32, inputs.Bound(c), 1});
  c.Is(matrices, {of_matrices, groups * outputs.Width(c), inputs.Width(c)});
  c.Is(bias, {of_bias, 1, groups * outputs.Width(c)});
}

void CheckGemm(const pb::GroupedGemm& op, const Checker& c) {
  const bool in_fp8 = IsFp8(c[op.x()].dtype);
  const pb::DType wide = in_fp8 ? pb::BF16 : c.Float(op.x()).dtype;
  c.Typed(op.out(), wide);
  c.Require(!op.backward() || (op.bias() == kNoTensor && !in_fp8), "`backward` takes no bias, and no FP8");
  c.Require(op.scaling() != pb::COLUMN_BLOCKS && (in_fp8 || !op.fast_accumulation()),
            "its scaling or its accumulation does not suit it");
  CheckLayer(op, c, in_fp8 ? pb::E4M3 : wide, wide);
  CheckFp8Operands(c,
                   {op.x(), op.matrices(), op.x_scale(), op.matrices_scale(), op.scaling(), Groups(op, c)});
}

void CheckWeightGradient(const pb::GroupedWeightGradient& op, const Checker& c) {
  CheckLayer(op, c, pb::F32, pb::F32);
  CheckFp8Operands(c, {op.d_out(), op.x(), op.d_out_scale(), op.x_scale(), op.scaling()});
  if (!IsFp8(c[op.d_out()].dtype)) {
    c.Typed(op.x(), c.Float(op.d_out()).dtype);
    c.Require(op.uncast_d_out() == kNoTensor, "only FP8 has `uncast_d_out`");
    c.Require(op.d_out_tokens() == kNoTensor || (op.x_tokens() == kNoTensor && op.d_bias() == kNoTensor),
              "a gathered `d_out` rules out a gathered `x` and a bias");
    return;
  }
  c.Typed(op.x(), pb::E4M3);
  if (op.scaling() == pb::PER_TENSOR) c.Typed(op.d_out(), pb::E5M2);
  c.Require(op.x_tokens() == kNoTensor && op.d_out_tokens() == kNoTensor && op.scaling() != pb::ROW_BLOCKS &&
                Divides(kFp8Block, c[op.x()].cols),
            "in FP8, its operands are transposes of whole blocks");
  c.Require((op.d_bias() == kNoTensor) == (op.uncast_d_out() == kNoTensor), "a bias needs `uncast_d_out`");
  c.Is(op.uncast_d_out(), {pb::BF16, c[op.uncast_d_out()].rows, c[op.d_out()].rows});
}

Routed RowsOf(const GroupedLayer& layer) { return {layer.inputs.AsRouted(), layer.outputs.AsRouted()}; }

// The bytes are those of the whole op, of which the GEMM may be a part.
OpWork LayerWork(const GroupedLayer& layer, const Context& c) {
  const auto [inputs, outputs, matrices, bias] = layer;
  const Sorted& gathered = inputs.tokens != kNoTensor ? inputs : outputs;
  return {.flops = 2 * inputs.Used(c) * inputs.Width(c) * outputs.Width(c),
          .bytes = c.OperandBytes() - c.BytesOfIdleTokens(gathered.values, gathered.tokens),
          .in_fp8 = IsFp8(c[inputs.values].dtype)};
}

Sizes GemmSizes(const pb::GroupedGemm& op, const Context& c, const OpWork& work) {
  const double groups = Groups(op, c);
  return {.groups = groups,
          .rows = c.UsedRows(op.out()) / groups,
          .cols = c[op.out()].cols,
          .depth = c[op.x()].cols,
          .bytes = work.bytes};
}

// `vector` is a further operand that the kernel loads in wide pieces.
std::string LayerReason(const GroupedLayer& layer, TensorId vector, const Context& c) {
  const auto [inputs, outputs, matrices, bias] = layer;
  const pb::DType type = c[inputs.values].dtype;
  const int64_t multiple = IsFp8(type) ? kFp8Multiple : 8;
  return FirstReason(
      {Unless(type != pb::F32, "grouped GEMMs take bf16 or fp16, not fp32"),
       Unless(Divides(multiple, inputs.Width(c)) && Divides(multiple, outputs.Width(c)),
              "grouped GEMMs take widths that are multiples of {}, not {} and {}", multiple, inputs.Width(c),
              outputs.Width(c)),
       Unless(c.AreAligned({inputs.values, outputs.values, matrices, vector}),
              "grouped GEMMs take tensors that start at a multiple of {} bytes", gpu::kOperandAlignment)});
}

// The bias's gradient is summed by a kernel of its own, which takes any address.
std::string WeightGradientReason(const pb::GroupedWeightGradient& op, const Context& c) {
  return LayerReason(LayerOf(op), op.x_scale(), c);
}

// fp32 copies of one expert's operands, which may have all the rows, and as much slack.
double OneExpertsCopies(const GroupedLayer& layer, const Context& c) {
  const double inputs = layer.inputs.Width(c);
  const double outputs = layer.outputs.Width(c);
  return 2 * (layer.inputs.Bound(c) * (inputs + outputs) + inputs * outputs) * sizeof(float);
}

constexpr Traits kGroupedGemm = {kKernel, CostClass::kGroupedGemm, kNoWeightRole, kNeverTap};

// `narrow` is SwiGLU's result, or its gradient.
void CheckFused(const auto& op, const Checker& c, TensorId narrow) {
  CheckGemm(GemmOf(op), c);
  const Dims active = c.Float(narrow);
  c.Is(op.projected(), {active.dtype, active.rows, 2 * active.cols});
  c.Is(op.row_weights(), {pb::F32, active.rows, 1});
  c.Is(op.used_rows(), {pb::I32, 1, 1});
}

constexpr auto kFusedWork = [](const auto& op, const Context& c) {
  return LayerWork(LayerOf(GemmOf(op)), c);
};

constexpr auto kFusedSizes = [](const auto& op, const Context& c, const OpWork& work) {
  return GemmSizes(GemmOf(op), c, work);
};

constexpr auto kFusedReason = [](const auto& op, const Context& c) {
  return LayerReason(LayerOf(GemmOf(op)), kNoTensor, c);
};

constexpr auto kFusedCopies = [](const auto& op, const Context& c) {
  return OneExpertsCopies(LayerOf(GemmOf(op)), c) + 6 * c[op.projected()].elements() * sizeof(float);
};

}  // namespace

// Its bias costs nothing, and so is no part of its flavour.
constinit const Definition<pb::GroupedGemm> kGroupedGemmOp = {
    .traits = kGroupedGemm,
    .check = CheckGemm,
    .routed = [](const pb::GroupedGemm& op) { return RowsOf(LayerOf(op)); },
    .work = [](const pb::GroupedGemm& op, const Context& c) { return LayerWork(LayerOf(op), c); },
    .profile_name = "grouped_gemm",
    .sizes = GemmSizes,
    .flavour =
        [](const pb::GroupedGemm& op, const Context&) {
          return Flavour({{op.backward(), "backward"},
                          {op.fast_accumulation(), "fast_sums"},
                          {op.scaling() != pb::PER_TENSOR, "blockwise"}});
        },
    .support = {[](const pb::GroupedGemm& op, const Context& c) {
                  return LayerReason(LayerOf(op), op.bias(), c);
                },
                [](const pb::GroupedGemm& op, const Context& c) { return OneExpertsCopies(LayerOf(op), c); }},
};

constinit const Definition<pb::GroupedWeightGradient> kGroupedWeightGradientOp = {
    .traits = {kKernel, CostClass::kGroupedWeightGradient, kSumsGradient, kNeverTap},
    .check = CheckWeightGradient,
    .routed =
        [](const pb::GroupedWeightGradient& op) {
          Routed routed = RowsOf(LayerOf(op));
          routed.push_back({op.uncast_d_out(), Rows::kExpert});
          return routed;
        },
    .work =
        [](const pb::GroupedWeightGradient& op, const Context& c) {
          OpWork work = LayerWork(LayerOf(op), c);
          work.bytes -= c.Bytes(op.x_scale()) + c.Bytes(op.d_out_scale());
          return work;
        },
    .profile_name = "grouped_weight_gradient",
    .sizes =
        [](const pb::GroupedWeightGradient& op, const Context& c, const OpWork& work) {
          const double groups = Groups(op, c);
          const GroupedLayer layer = LayerOf(op);
          return Sizes{.groups = groups,
                       .rows = layer.outputs.Width(c),
                       .cols = layer.inputs.Width(c),
                       .depth = layer.inputs.Used(c) / groups,
                       .bytes = work.bytes};
        },
    .flavour =
        [](const pb::GroupedWeightGradient& op, const Context& c) {
          return Flavour({{op.d_bias(), "d_bias"},
                          {c.accumulates(), "add"},
                          {op.scaling() != pb::PER_TENSOR, "blockwise"}});
        },
    .support = {WeightGradientReason, [](const pb::GroupedWeightGradient& op,
                                         const Context& c) { return OneExpertsCopies(LayerOf(op), c); }},
};

// Where no fused kernel serves these two, the grouped GEMM and the activation's kernel do.
constinit const Definition<pb::GroupedSwigluGemm> kGroupedSwigluGemmOp = {
    .traits = kGroupedGemm,
    .check = [](const pb::GroupedSwigluGemm& op, const Checker& c) { CheckFused(op, c, op.out()); },
    .routed =
        [](const pb::GroupedSwigluGemm& op) {
          Routed routed = RowsOf(LayerOf(GemmOf(op)));
          routed.push_back({op.out(), Rows::kExpert});
          return routed;
        },
    .work = kFusedWork,
    .profile_name = "grouped_swiglu_gemm",
    .sizes = kFusedSizes,
    .flavour = kPlain,
    .support = {kFusedReason, kFusedCopies},
};

constinit const Definition<pb::GroupedSwigluGemmBackward> kGroupedSwigluGemmBackwardOp = {
    .traits = kGroupedGemm,
    .check =
        [](const pb::GroupedSwigluGemmBackward& op, const Checker& c) {
          CheckFused(op, c, op.d_out());
          c.Is(op.d_projected(), c[op.projected()]);
          c.Require((op.row_weights() == kNoTensor) == (op.d_row_weights() == kNoTensor),
                    "weights come with their gradient");
          c.Is(op.d_row_weights(), c[op.row_weights()]);
        },
    .routed =
        [](const pb::GroupedSwigluGemmBackward& op) {
          Routed routed = RowsOf(LayerOf(GemmOf(op)));
          routed.insert(routed.end(), {{op.projected(), Rows::kExpert}, {op.d_projected(), Rows::kExpert}});
          return routed;
        },
    .work = kFusedWork,
    .profile_name = "grouped_swiglu_gemm_backward",
    .sizes = kFusedSizes,
    .flavour = kPlain,
    .support = {kFusedReason, kFusedCopies},
};

}  // namespace mplan::definitions
