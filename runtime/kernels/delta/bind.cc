#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/delta/kernels.h"
#include "schema/delta_workspace.h"

namespace mplan::gpu {
namespace {

// All but the results and d_out.
DeltaNetArgs ArgsOf(const auto& op, const BindContext& at, bool backward) {
  const pb::DeltaNetShape& shape = op.shape();
  const Matrix x = at.Rows(op.x());
  const DeltaNetWorkspace layout = LayOutDeltaNetWorkspace(shape, x.rows, backward);
  auto* const workspace = at.Workspace<std::byte>(op.workspace(), layout.bytes);
  const auto of_value_heads = [&](int64_t start, int64_t size) {
    return Matrix{workspace + start, x.type, x.rows, shape.value_heads() * size};
  };
  const auto floats = [&](int64_t start) { return reinterpret_cast<float*>(workspace + start); };
  return {.tensor_cores = at.tensor_cores(),
          .batch = static_cast<int>(shape.batch()),
          .length = static_cast<int>(x.rows / shape.batch()),
          .key_heads = static_cast<int>(shape.key_heads()),
          .value_heads = static_cast<int>(shape.value_heads()),
          .key_size = static_cast<int>(shape.key_size()),
          .value_size = static_cast<int>(shape.value_size()),
          .members = static_cast<int>(at.rank().GroupSize(shape.head_axis())),
          .member = static_cast<int>(at.rank().Coordinate(shape.head_axis())),
          .x = x,
          .gates = at.Like(op.x(), op.gates()),
          .filters = at.Like(op.x(), op.filters()),
          .a_log = at.Like(op.x(), op.a_log()),
          .dt_bias = at.Like(op.x(), op.dt_bias()),
          .document_positions = at.Ints(op.document_positions()),
          .mixed = {workspace + layout.mixed, x.type, x.rows, x.cols},
          .corrections = of_value_heads(layout.corrections, shape.value_size()),
          .d_queries = of_value_heads(layout.d_queries, shape.key_size()),
          .d_keys = of_value_heads(layout.d_keys, shape.key_size()),
          .d_values = of_value_heads(layout.d_values, shape.value_size()),
          .decays = reinterpret_cast<ChunkDecays*>(workspace + layout.decays),
          .solves = workspace + layout.solves,
          .scores = workspace + layout.scores,
          .states = workspace + layout.states,
          .d_states = workspace + layout.d_states,
          .partial_d_filters = floats(layout.partial_d_filters),
          .partial_d_a_log = floats(layout.partial_d_a_log),
          .partial_d_dt_bias = floats(layout.partial_d_dt_bias)};
}

}  // namespace

Kernel Bind(const pb::DeltaNet& op, const BindContext& at) {
  DeltaNetArgs args = ArgsOf(op, at, /*backward=*/false);
  args.out = at.Like(op.x(), op.out());
  return Launcher(args);
}

Kernel Bind(const pb::DeltaNetBackward& op, const BindContext& at) {
  DeltaNetArgs args = ArgsOf(op, at, /*backward=*/true);
  args.d_out = at.Like(op.x(), op.d_out());
  args.d_x = at.Like(op.x(), op.d_x());
  args.d_gates = at.Like(op.x(), op.d_gates());
  args.d_filters = at.Floats(op.d_filters());
  args.d_a_log = at.Floats(op.d_a_log());
  args.d_dt_bias = at.Floats(op.d_dt_bias());
  args.accumulate = at.accumulate();
  return Launcher(args);
}

}  // namespace mplan::gpu
