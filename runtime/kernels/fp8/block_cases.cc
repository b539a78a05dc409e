#include "runtime/kernels/fp8/block_cases.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/kernels/fp8/cases.h"
#include "schema/casts.h"
#include "schema/fp8_blocks.h"
#include "schema/workspace.h"

namespace mplan {
namespace {

// A few large values give neighbouring blocks different scales.
TensorId WithSpikes(Case& c, TensorId id, int64_t rows) {
  const int64_t cols = c.ShapeOf(id).cols;
  for (int64_t spike = 0; spike < std::min<int64_t>(rows / 2, 500); ++spike) {
    const auto row = static_cast<int64_t>(c.random()() % rows);
    c.Set(id, row, static_cast<int64_t>(c.random()() % cols), std::ldexp(-3.5, static_cast<int>(spike % 3)));
  }
  return id;
}

TensorId Spiky(Case& c, Shape shape) { return WithSpikes(c, c.Normal(shape), shape.rows); }

TensorId SpikyRows(Case& c, const GroupedSize& size, int64_t cols) {
  return WithSpikes(c, GroupedRows(c, size, cols), size.UsedRows());
}

CastLayout LayoutOf(const Case& c, Shape shape, TensorId offsets, int64_t matrices) {
  return {shape.rows, shape.cols, offsets != kNoTensor ? c.ShapeOf(offsets).cols - 1 : 0, matrices};
}

TensorId Poisoned(Case& c, pb::DType type, Sides sides) { return c.Poisoned(type, {sides.rows, sides.cols}); }

// Gives the case's last op the operands of a cast, and returns the one for its plain result.
TensorId SetCast(Case& c, auto& op, Shape shape, const CastKind& kind) {
  const CastLayout layout = LayoutOf(c, shape, kind.offsets, kind.matrices);
  const pb::DType format = kind.of_gradient && !kind.blockwise ? pb::E5M2 : pb::E4M3;
  op.set_offsets(kind.offsets);
  op.set_transposed(Poisoned(c, format, layout.Transposed()));
  if (kind.blockwise) {
    op.set_out_scales(Poisoned(c, pb::F32, layout.Scales()));
    op.set_transposed_scales(Poisoned(c, pb::F32, layout.TransposedScales()));
  } else {
    op.set_scale(Scalar(c, format == pb::E4M3 ? 0x1p-6F : 0x1p-12F));
    op.set_amax(Scalar(c, 0.25F));
  }
  c.AllowSpareRows();
  return c.Poisoned(format, shape);
}

TensorId ScaleOf(const pb::Quantize& cast) {
  return cast.scale() != kNoTensor ? cast.scale() : cast.out_scales();
}

TensorId TransposedScaleOf(const pb::Quantize& cast) {
  return cast.scale() != kNoTensor ? cast.scale() : cast.transposed_scales();
}

GroupedSize Ragged(int64_t tokens = 0) { return {{0, 3, 145, 0, 128, 1, 301, 0}, 272, 144, 70, tokens}; }

void Casts(Case& c) {
  for (const bool blockwise : {false, true}) {
    const GroupedSize size = Ragged(/*tokens=*/90);
    const TensorId offsets = Offsets(c, size);
    const CastKind of_groups = {.blockwise = blockwise, .of_gradient = true, .offsets = offsets};
    AddBlockTranspose(c, AddBlockQuantize(c, SpikyRows(c, size, 272), of_groups), offsets);
    AddBlockTranspose(c,
                      AddBlockQuantize(c, Spiky(c, {3 * 144, 272}), {.blockwise = blockwise, .matrices = 3}));
    const pb::Quantize& tokens = AddBlockQuantize(c, Spiky(c, {144, 400}), {.blockwise = blockwise});
    AddBlockTranspose(c, tokens);
    AddBlockTranspose(c, tokens, offsets, TokensOfRows(c, size));
  }
}

// Each fused op is followed by a copy without its cast, and a Quantize of that.
void SwigluCasts(Case& c) {
  for (const bool blockwise : {false, true}) {
    for (const bool backward : {false, true}) {
      GroupedSize size = Ragged();
      if (blockwise && backward) size.outputs = 256;
      AddSwigluCast(c, size, {.blockwise = blockwise, .of_gradient = backward});
      const pb::Op fused = *c.ops().rbegin();
      const auto strip = [&c](auto& op) {
        op.clear_scale(), op.clear_amax(), op.clear_offsets(), op.clear_transposed();
        op.clear_out_scales(), op.clear_transposed_scales();
        return c.Poisoned(c.ShapeOf(CastOf(op).out));
      };
      pb::Op& plain = c.AddOp() = fused;
      const TensorId result =
          backward ? strip(*plain.mutable_activation_backward()) : strip(*plain.mutable_activation());
      if (backward) {
        plain.mutable_activation_backward()->set_d_x(result);
        plain.mutable_activation_backward()->set_d_row_weights(c.Poisoned(pb::F32, {size.AllRows(), 1}));
      } else {
        plain.mutable_activation()->set_out(result);
      }
      AddBlockQuantize(c, result, {blockwise, backward, Offsets(c, size)});
    }
  }
}

// As FusionFaults. The gradient of the rows' weights is summed in another order.
std::string SwigluCastFaults(Device& gpu, const Case& c) {
  BoundCase bound(gpu, c);
  std::string faults = FallbackOf(bound);
  const Image result = bound.Run(/*as_graph=*/faults.empty());
  for (int first = 0; first < c.ops().size(); first += 3) {
    const pb::Op& op = c.ops()[first];
    const Cast fused = op.has_activation() ? CastOf(op.activation()) : CastOf(op.activation_backward());
    const Cast apart = CastOf(c.ops()[first + 2].quantize());
    for (const auto member :
         {&Cast::out, &Cast::transposed, &Cast::amax, &Cast::out_scales, &Cast::transposed_scales}) {
      const int64_t rows = fused.*member != kNoTensor ? c.ShapeOf(fused.*member).rows : 0;
      int64_t row = 0;
      while (row < rows && std::ranges::equal(c.RowBytes(result, fused.*member, row),
                                              c.RowBytes(result, apart.*member, row)))
        ++row;
      if (row < rows)
        faults += fmt::format("Row {} of a result of op {} differs from a separate cast's. ", row, first);
    }
    if (op.has_activation()) continue;
    const std::vector<float> ours = c.Values(result, op.activation_backward().d_row_weights());
    const std::vector<float> theirs =
        c.Values(result, c.ops()[first + 1].activation_backward().d_row_weights());
    const auto agree = [](float a, float b) {
      return std::isnan(b) ? std::isnan(a) : std::abs(a - b) < 1e-4;
    };
    if (!std::ranges::equal(ours, theirs, agree)) faults += "The gradient of the rows' weights differs. ";
  }
  return faults;
}

void GroupedGemms(Case& c) {
  for (const bool blockwise : {false, true}) {
    AddFp8GroupedGemm(c, Ragged(/*tokens=*/96), {.blockwise = blockwise});
    AddFp8GroupedGemm(c, Ragged(), {.blockwise = blockwise}, {.bias = true});
    AddFp8GroupedGemm(c, Ragged(/*tokens=*/96), {.blockwise = blockwise, .of_gradient = true});
    AddFp8GroupedWeightGradient(c, Ragged(), blockwise, {.bias = true});
  }
}

void DenseGemms(Case& c) { AddBlockwiseGemm(c, {304, 400}, 336, {.addend = true, .bias = true}); }

// Without a contest, the first size goes to cuBLASLt if it has a kernel, and the second fills the GPU with
// ours.
void DenseWeightGradients(Case& c) {
  c.plan.mutable_training()->set_deterministic(true);
  for (const pb::DType type : {pb::F32, pb::BF16}) {
    AddBlockwiseWeightGradient(c, {304, 400}, 336, type);
    AddBlockwiseWeightGradient(c, {304, 1488}, 2768, type);
  }
}

}  // namespace

pb::Quantize& AddBlockQuantize(Case& c, TensorId x, const CastKind& kind) {
  pb::Quantize& op = *c.AddOp().mutable_quantize();
  op.set_x(x);
  op.set_matrices(kind.matrices);
  op.set_out(SetCast(c, op, c.ShapeOf(x), kind));
  return op;
}

pb::Transpose& AddBlockTranspose(Case& c, const pb::Quantize& cast, TensorId offsets, TensorId tokens) {
  pb::Transpose& op = *c.AddOp().mutable_transpose();
  const Shape shape = {c.ShapeOf(tokens != kNoTensor ? tokens : cast.out()).rows, c.ShapeOf(cast.out()).cols};
  const CastLayout layout = LayoutOf(c, shape, offsets, cast.matrices());
  op.set_x(cast.out());
  op.set_x_scales(cast.out_scales());
  op.set_offsets(offsets);
  op.set_tokens(tokens);
  op.set_matrices(cast.matrices());
  op.set_out(Poisoned(c, c.tensor(cast.out()).dtype(), layout.Transposed()));
  if (cast.out_scales() != kNoTensor) op.set_out_scales(Poisoned(c, pb::F32, layout.TransposedScales()));
  c.AllowSpareRows();
  return op;
}

void AddSwigluCast(Case& c, const GroupedSize& size, const CastKind& kind) {
  CastKind of_groups = kind;
  of_groups.offsets = Offsets(c, size);
  const auto set_rows = [&](auto& op) {
    op.set_x(GroupedRows(c, size, 2 * size.outputs));
    op.set_used_rows(c.Columns(of_groups.offsets, std::ssize(size.groups), 1));
    op.set_row_weights(c.Normal(pb::F32, {size.AllRows(), 1}));
    op.set_function(pb::SWIGLU);
  };
  if (!kind.of_gradient) {
    pb::Activation& op = *c.AddOp().mutable_activation();
    set_rows(op);
    op.set_out(SetCast(c, op, {size.AllRows(), size.outputs}, of_groups));
    return;
  }
  pb::ActivationBackward& op = *c.AddOp().mutable_activation_backward();
  set_rows(op);
  op.set_d_out(GroupedRows(c, size, size.outputs));
  op.set_d_x(SetCast(c, op, c.ShapeOf(op.x()), of_groups));
  op.set_d_row_weights(c.Poisoned(pb::F32, {size.AllRows(), 1}));
  op.set_workspace(c.Workspace(WeightedCastWorkspaceBytes(size.AllRows(), size.outputs)));
}

pb::GroupedGemm& AddFp8GroupedGemm(Case& c, const GroupedSize& size, const CastKind& kind, Options options) {
  const int64_t groups = std::ssize(size.groups);
  const TensorId offsets = Offsets(c, size);
  const pb::Quantize& x = size.tokens > 0 ? AddBlockQuantize(c, Spiky(c, {size.tokens, size.inputs}), kind)
                                          : AddBlockQuantize(c, SpikyRows(c, size, size.inputs),
                                                             {kind.blockwise, kind.of_gradient, offsets});
  const pb::Quantize& matrices = AddBlockQuantize(c, Spiky(c, {groups * size.outputs, size.inputs}),
                                                  {.blockwise = kind.blockwise, .matrices = groups});
  pb::GroupedGemm& op = *c.AddOp().mutable_grouped_gemm();
  op.set_x(x.out());
  op.set_x_scale(ScaleOf(x));
  op.set_tokens(TokensOfRows(c, size));
  op.set_offsets(offsets);
  op.set_matrices(matrices.out());
  op.set_matrices_scale(ScaleOf(matrices));
  if (options.bias) op.set_bias(c.Normal({1, groups * size.outputs}));
  op.set_out(c.Poisoned({size.AllRows(), size.outputs}));
  op.set_scaling(kind.blockwise ? pb::ROW_BLOCKS : pb::PER_TENSOR);
  op.set_fast_accumulation(!kind.blockwise && !kind.of_gradient);
  c.AllowSpareRows();
  return op;
}

pb::GroupedWeightGradient& AddFp8GroupedWeightGradient(Case& c, const GroupedSize& size, bool blockwise,
                                                       Options options) {
  const int64_t groups = std::ssize(size.groups);
  const TensorId offsets = Offsets(c, size);
  const pb::Quantize& d_out =
      AddBlockQuantize(c, SpikyRows(c, size, size.outputs), {blockwise, true, offsets});
  const pb::Quantize& x = AddBlockQuantize(c, SpikyRows(c, size, size.inputs), {blockwise, false, offsets});
  pb::GroupedWeightGradient& op = *c.AddOp().mutable_grouped_weight_gradient();
  op.set_d_out(d_out.transposed());
  op.set_d_out_scale(TransposedScaleOf(d_out));
  op.set_x(x.transposed());
  op.set_x_scale(TransposedScaleOf(x));
  op.set_offsets(offsets);
  op.set_d_matrices(c.Total(pb::F32, {groups * size.outputs, size.inputs}));
  op.set_scaling(blockwise ? pb::COLUMN_BLOCKS : pb::PER_TENSOR);
  if (!options.bias) return op;
  op.set_uncast_d_out(d_out.x());
  op.set_d_bias(c.Total(pb::F32, {1, groups * size.outputs}));
  op.set_workspace(c.Workspace(GroupedBiasWorkspaceBytes(groups, size.outputs)));
  return op;
}

void AddBlockwiseGemm(Case& c, Shape x, int64_t outputs, Options options) {
  const pb::Quantize& a = AddBlockQuantize(c, Spiky(c, x), {.blockwise = true});
  const pb::Quantize& b =
      AddBlockQuantize(c, Spiky(c, {outputs, x.cols}), {.blockwise = true, .matrices = 1});
  pb::Gemm& op = *c.AddOp().mutable_gemm();
  op.set_a(a.out());
  op.set_a_scale(a.out_scales());
  op.set_b(b.out());
  op.set_b_scale(b.out_scales());
  op.set_transpose_b(true);
  op.set_scaling(pb::ROW_BLOCKS);
  if (options.bias) op.set_bias(c.Normal({1, outputs}));
  if (options.addend) op.set_addend(c.Normal({x.rows, outputs}));
  op.set_out(c.Total(pb::BF16, {x.rows, outputs}));
}

void AddBlockwiseWeightGradient(Case& c, Shape x, int64_t outputs, pb::DType type) {
  const pb::Quantize& a = AddBlockQuantize(c, Spiky(c, {x.rows, outputs}), {.blockwise = true});
  const pb::Quantize& b = AddBlockQuantize(c, Spiky(c, x), {.blockwise = true});
  pb::Gemm& op = *c.AddOp().mutable_gemm();
  op.set_a(a.transposed());
  op.set_a_scale(a.transposed_scales());
  op.set_b(b.transposed());
  op.set_b_scale(b.transposed_scales());
  op.set_transpose_b(true);
  op.set_scaling(pb::COLUMN_BLOCKS);
  op.set_workspace(c.Workspace(kMiB));
  op.set_out(c.Total(type, {outputs, x.cols}));
}

std::string Fp8GemmFaults(Device& gpu, const Case& c) {
  Expectation expected;
  for (const pb::Op& op : c.ops())
    expected.rounded_sums.insert(expected.rounded_sums.end(),
                                 {op.gemm().out(), op.grouped_weight_gradient().d_matrices()});
  return Faults(gpu, c, expected);
}

Checks BlockChecks() {
  using enum KernelCheck::Needs;
  return {
      {"FP8 casts in blocks and groups", {pb::BF16}, Casts, Expecting({}), kFp8},
      {"FP8 activations in blocks and groups", {pb::BF16}, SwigluCasts, SwigluCastFaults, kFp8},
      {"grouped FP8 GEMMs", {pb::BF16}, GroupedGemms, Fp8GemmFaults, kHopper},
      {"blockwise FP8 GEMMs", {pb::BF16}, DenseGemms, Fp8GemmFaults, kHopper},
      {"blockwise FP8 weight gradients", {pb::BF16}, DenseWeightGradients, Fp8GemmFaults, kHopper},
  };
}

}  // namespace mplan
