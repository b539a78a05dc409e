#include <utility>

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/experts/kernels.h"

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

// With `of_pairs`, each pair counts as a token with one choice.
Matrix TokensOf(const auto& op, Matrix matrix) {
  if (op.of_pairs()) matrix.rows *= std::exchange(matrix.cols, 1);
  return matrix;
}

}  // namespace

Kernel Bind(const pb::Permute& op, const BindContext& at) {
  return Launcher(PermuteArgs{.x = TokensOf(op, at.Rows(op.x())),
                              .out = at.Like(op.x(), op.out()),
                              .rows = at.Ints(op.rows()),
                              .top_k = op.of_pairs() ? 1 : at.Columns(op.rows())});
}

Kernel Bind(const pb::ListTokens& op, const BindContext& at) {
  return Launcher(ListTokensArgs{.rows = at.Ints(op.rows()),
                                 .pairs = at[op.rows()].elements(),
                                 .top_k = at.Columns(op.rows()),
                                 .out = at.Ints(op.out())});
}

Kernel Bind(const pb::Unpermute& op, const BindContext& at) {
  ExpertOutputs outputs = ExpertOutputsOf(op, at);
  if (op.of_pairs()) outputs.top_k = 1;
  return Launcher(UnpermuteArgs{.outputs = outputs,
                                .addend = TokensOf(op, at.Like(op.y(), op.addend())),
                                .out = TokensOf(op, at.Like(op.y(), op.out()))});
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

Kernel Bind(const pb::PlaceArrivals& op, const BindContext& at) {
  return Launcher(PlaceArrivalsArgs{.arrivals = ArrivalsOf(op, at),
                                    .all_rows = at.Ints(op.all_rows()),
                                    .pairs = at[op.all_rows()].elements(),
                                    .chunk_rows = static_cast<int32_t>(op.chunk_rows()),
                                    .first = {at.Ints(op.rows()), at.Ints(op.offsets())},
                                    .later = {at.Ints(op.later_rows()), at.Ints(op.later_offsets())}});
}

}  // namespace mplan::gpu
