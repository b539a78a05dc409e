#include <algorithm>

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/experts/grouped.h"
#include "runtime/kernels/experts/kernels.h"
#include "runtime/kernels/sums/kernels.h"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

ExpertOutputs ExpertOutputsOf(const auto& op, const BindContext& at) {
  return {.y = at.Rows(op.y()),
          .rows = at.Ints(op.rows()),
          .weights = at.Floats(op.weights()),
          .top_k = at.Columns(op.rows()),
          .pairs = at[op.rows()].elements()};
}

Arrivals ArrivalsOf(const auto& op, const BindContext& at) {
  const View all = at[op.all_offsets()];
  const int64_t own = (all.cols - 1) / at.rank().GroupSize(pb::EXPERT);
  return {.offsets = at.Ints(op.all_offsets()) + at.rank().Coordinate(pb::EXPERT) * own,
          .stride = all.stride,
          .senders = static_cast<int>(all.rows),
          .experts = static_cast<int>(own)};
}

// Gives Hopper's kernels their workspace, if this GPU has them and it fits.
GroupedGemmArgs WithBestKernel(const BindContext& at, GroupedGemmArgs args, std::span<std::byte> workspace) {
  const TensorCores best = at.tensor_cores();
  const int64_t needed = HopperWorkspaceBytes(args.groups, std::max(args.inputs.cols, args.outputs.cols));
  if (best == TensorCores::kHopper && std::ssize(workspace) >= needed) args.workspace = workspace.data();
  return args;
}

}  // namespace

Kernel Bind(const pb::Permute& op, const BindContext& at) {
  return Launcher(PermuteArgs{.x = at.Rows(op.x()),
                              .out = at.Like(op.x(), op.out()),
                              .rows = at.Ints(op.rows()),
                              .top_k = at.Columns(op.rows())});
}

Kernel Bind(const pb::Unpermute& op, const BindContext& at) {
  return Launcher(UnpermuteArgs{.outputs = ExpertOutputsOf(op, at),
                                .addend = at.Like(op.y(), op.addend()),
                                .out = at.Like(op.y(), op.out())});
}

Kernel Bind(const pb::UnpermuteBackward& op, const BindContext& at) {
  return Launcher(UnpermuteBackwardArgs{.outputs = ExpertOutputsOf(op, at),
                                        .d_out = at.Like(op.y(), op.d_out()),
                                        .d_y = at.Like(op.y(), op.d_y()),
                                        .d_weights = at.Floats(op.d_weights())});
}

Kernel Bind(const pb::Regroup& op, const BindContext& at) {
  return Launcher(RegroupArgs{.x = at.Rows(op.x()),
                              .out = at.Like(op.x(), op.out()),
                              .arrivals = ArrivalsOf(op, at),
                              .inverse = op.inverse()});
}

Kernel Bind(const pb::ExpertOffsets& op, const BindContext& at) {
  return Launcher(ExpertOffsetsArgs{.arrivals = ArrivalsOf(op, at), .out = at.Ints(op.out())});
}

Kernel Bind(const pb::GroupedGemm& op, const BindContext& at) {
  const Matrix x = at.Rows(op.x());
  const Matrix out = at.Like(op.x(), op.out());
  return Launcher(WithBestKernel(at,
                                 {.pass = op.backward() ? GroupedPass::kInputGradient : GroupedPass::kForward,
                                  .inputs = op.backward() ? out : x,
                                  .outputs = op.backward() ? x : out,
                                  .matrices = at.Like(op.x(), op.matrices()),
                                  .bias = op.backward() ? Matrix{} : at.Like(op.x(), op.bias()),
                                  .offsets = at.Ints(op.offsets()),
                                  .groups = at.Columns(op.offsets()) - 1},
                                 ToWorkspace(at[op.workspace()])));
}

Kernel Bind(const pb::GroupedWeightGradient& op, const BindContext& at) {
  const Matrix d_out = at.Rows(op.d_out());
  const int groups = at.Columns(op.offsets()) - 1;
  const GroupedGemmArgs gemm = WithBestKernel(at,
                                              {.pass = GroupedPass::kWeightGradient,
                                               .inputs = at.Like(op.d_out(), op.x()),
                                               .outputs = d_out,
                                               .matrices = ToMatrix(at.Typed(op.d_matrices(), pb::F32)),
                                               .offsets = at.Ints(op.offsets()),
                                               .groups = groups,
                                               .accumulate = at.accumulate()},
                                              ToWorkspace(at[op.workspace()]));
  if (op.d_bias() == kNoTensor) return Launcher(gemm);
  // The two take turns with the workspace.
  const ColumnSumArgs sum{
      .x = d_out,
      .out = at.Floats(op.d_bias()),
      .workspace = at.Workspace<float>(op.workspace(), 4 * kMaxGroupPartialSums * groups * d_out.cols),
      .weight = 1,
      .accumulate = at.accumulate(),
      .offsets = gemm.offsets,
      .groups = groups};
  return {.launch = [gemm, sum](Stream stream) {
    Launch(sum, ToCuda(stream));
    Launch(gemm, ToCuda(stream));
  }};
}

}  // namespace mplan::gpu
