#include "runtime/kernels/experts/bind_grouped.h"

#include <utility>

#include "runtime/kernels/fp8/bind.h"
#include "runtime/kernels/linear/kernels.h"
#include "runtime/kernels/sums/kernels.h"
#include "schema/fused_gemm.h"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

Kernel InTurn(Kernel first, Kernel second) {
  return {.launch = [first = std::move(first), second = std::move(second)](Stream stream) {
    first.launch(stream);
    second.launch(stream);
  }};
}

// Other GPUs, and operands that the fused kernel cannot store, take the two parts.
Kernel BindFused(const auto& op, const BindContext& at, [[maybe_unused]] const auto& args, TensorId result) {
  if constexpr (kBuiltForHopper) {
    if (at.tensor_cores() == TensorCores::kHopper && at[op.projected()].cols % 16 == 0 &&
        IsAligned(at[op.projected()].data) && IsAligned(at[result].data))
      return Launcher(args);
  }
  return InTurn(Bind(GemmOf(op), at), Bind(ActivationOf(op), at));
}

Kernel MatricesKernel(const pb::GroupedWeightGradient& op, const BindContext& at) {
  const Matrix total = ToMatrix(at.Typed(op.d_matrices(), pb::F32));
  const bool gathers_inputs = op.x_tokens() != kNoTensor;
  const RowGroups groups = GroupsOf(at, op.offsets(), gathers_inputs ? op.x_tokens() : op.d_out_tokens());
  if (op.x_scale() != kNoTensor) {
    return OnHopperAlone(at,
                         Fp8WeightGradientArgs{.d_out = Fp8Input(at.binding(), op.d_out(), op.d_out_scale()),
                                               .x = Fp8Input(at.binding(), op.x(), op.x_scale()),
                                               .total = total,
                                               .groups = groups,
                                               .blockwise = op.scaling() != pb::PER_TENSOR,
                                               .accumulate = at.accumulate()});
  }
  return GroupedKernel(at, {.pass = GroupedPass::kWeightGradient,
                            .inputs = at.Like(op.d_out(), op.x()),
                            .outputs = at.Rows(op.d_out()),
                            .matrices = total,
                            .groups = groups,
                            .gathers_inputs = gathers_inputs,
                            .accumulate = at.accumulate()});
}

}  // namespace

Kernel GroupedKernel(const BindContext& at, GroupedGemmArgs args) {
  args.on_hopper = at.tensor_cores() == TensorCores::kHopper;
  return Launcher(args);
}

Kernel BiasGradientKernel(const Matrix& d_out, const RowGroups& groups, float* d_bias, float* workspace,
                          bool accumulate) {
  return Launcher(ColumnSumArgs{.x = d_out,
                                .out = d_bias,
                                .workspace = workspace,
                                .weight = 1,
                                .accumulate = accumulate,
                                .offsets = groups.offsets,
                                .groups = groups.count});
}

Kernel Bind(const pb::GroupedGemm& op, const BindContext& at) {
  const RowGroups groups = GroupsOf(at, op.offsets(), op.tokens());
  const Matrix out = at.Rows(op.out());
  if (op.x_scale() != kNoTensor) {
    return OnHopperAlone(at, Fp8GemmArgs{.a = Fp8Input(at.binding(), op.x(), op.x_scale()),
                                         .b = Fp8Input(at.binding(), op.matrices(), op.matrices_scale()),
                                         .bias = at.Rows(op.bias()),
                                         .out = out,
                                         .groups = groups,
                                         .blockwise = op.scaling() != pb::PER_TENSOR,
                                         .fast_accumulation = op.fast_accumulation()});
  }
  const Matrix x = at.Like(op.out(), op.x());
  return GroupedKernel(at, {.pass = op.backward() ? GroupedPass::kInputGradient : GroupedPass::kForward,
                            .inputs = op.backward() ? out : x,
                            .outputs = op.backward() ? x : out,
                            .matrices = at.Like(op.out(), op.matrices()),
                            .bias = at.Like(op.out(), op.bias()),
                            .groups = groups,
                            .gathers_inputs = !op.backward()});
}

Kernel Bind(const pb::GroupedWeightGradient& op, const BindContext& at) {
  Kernel of_matrices = MatricesKernel(op, at);
  if (op.d_bias() == kNoTensor) return of_matrices;
  const Matrix d_out = at.Rows(op.uncast_d_out() != kNoTensor ? op.uncast_d_out() : op.d_out());
  const RowGroups groups = GroupsOf(at, op.offsets());
  auto* const workspace =
      at.Workspace<float>(op.workspace(), GroupedBiasWorkspaceBytes(groups.count, d_out.cols));
  return InTurn(BiasGradientKernel(d_out, groups, at.Floats(op.d_bias()), workspace, at.accumulate()),
                std::move(of_matrices));
}

Kernel Bind(const pb::GroupedSwigluGemm& op, const BindContext& at) {
  return BindFused(op, at,
                   SwigluGemmArgs{.x = at.Rows(op.x()),
                                  .matrix = at.Rows(op.matrices()),
                                  .projected = at.Rows(op.projected()),
                                  .out = at.Rows(op.out()),
                                  .groups = GroupsOf(at, op.offsets(), op.tokens()),
                                  .row_weights = at.Floats(op.row_weights())},
                   op.out());
}

// The fused kernel never stores `d_out`, which has room for its parts of the weights' gradient.
Kernel Bind(const pb::GroupedSwigluGemmBackward& op, const BindContext& at) {
  return BindFused(op, at,
                   SwigluGemmBackwardArgs{.d_y = at.Rows(op.d_y()),
                                          .matrix = at.Rows(op.matrices()),
                                          .projected = at.Rows(op.projected()),
                                          .d_projected = at.Rows(op.d_projected()),
                                          .groups = GroupsOf(at, op.offsets(), op.tokens()),
                                          .row_weights = at.Floats(op.row_weights()),
                                          .d_row_weights = at.Floats(op.d_row_weights()),
                                          .workspace = at[op.d_out()].As<float>()},
                   op.d_projected());
}

}  // namespace mplan::gpu
