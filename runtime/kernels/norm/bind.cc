#include "runtime/kernels/elementwise/bind.h"

#include <utility>
#include <vector>

#include "runtime/kernels/fp8/bind.h"
#include "runtime/kernels/movement/kernels.h"
#include "runtime/kernels/norm/kernels.h"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

float GainOffset(bool zero_centered) { return zero_centered ? 1 : 0; }

NormedHeads HeadsOf(const auto& op, const BindContext& at, bool keys) {
  const pb::HeadNormShape& shape = op.shape();
  return {.x = at.Rows(op.x()),
          .weight = at.Like(op.x(), keys ? op.key_weight() : op.query_weight()),
          .first_col = keys ? int64_t{shape.query_heads()} * shape.head_size() : 0,
          .heads = static_cast<int>(keys ? shape.key_heads() : shape.query_heads()),
          .layer_norm = shape.layer_norm(),
          .epsilon = shape.epsilon(),
          .gain_offset = GainOffset(shape.zero_centered()),
          .table = at.Rows(op.table()),
          .positions = at.Ints(op.positions())};
}

// A launch for each kind of head, and a copy of the other columns.
template <typename Args>
Kernel InTurn(std::vector<Args> runs, const pb::HeadNormShape& shape, const View& from, const View& to) {
  const int64_t size = ElementBytes(from.dtype);
  const int64_t normed = (int64_t{shape.query_heads()} + shape.key_heads()) * shape.head_size() * size;
  const CopyArgs others{.x = from.data + normed,
                        .out = to.data + normed,
                        .rows = from.rows,
                        .width = from.cols * size - normed,
                        .x_stride = from.cols * size,
                        .out_stride = from.cols * size};
  return {.launch = [runs = std::move(runs), others](Stream stream) {
    for (const Args& run : runs) {
      if (run.in.heads > 0) Launch(run, ToCuda(stream));
    }
    if (others.width > 0 && others.x != others.out) Launch(others, ToCuda(stream));
  }};
}

}  // namespace

Kernel Bind(const pb::Norm& op, const BindContext& at) {
  const bool casts = op.scale() != kNoTensor;
  const NormArgs args{.add = Addition(op, at, op.sum()),
                      .weight = at.Like(op.x(), op.weight()),
                      .bias = at.Like(op.x(), op.bias()),
                      .out = at.Like(op.x(), casts ? kNoTensor : op.out()),
                      .stats = at.Floats(op.stats()),
                      .layer_norm = op.layer_norm(),
                      .epsilon = op.epsilon(),
                      .gain_offset = GainOffset(op.zero_centered()),
                      .mean_squares = at.Floats(op.mean_squares())};
  if (!casts) return Launcher(args);
  at.Typed(op.x(), pb::BF16);
  return Launcher(NormCastArgs{.norm = args, .result = CastOutput(at.binding(), CastOf(op))});
}

Kernel Bind(const pb::NormBackward& op, const BindContext& at) {
  const Matrix x = at.Rows(op.x());
  return Launcher(NormBackwardArgs{
      .d_out = at.Like(op.x(), op.d_out()),
      .x = x,
      .weight = at.Like(op.x(), op.weight()),
      .addend = at.Like(op.x(), op.addend()),
      .d_x = at.Like(op.x(), op.d_x()),
      .stats = at.Floats(op.stats()),
      .d_weight = at.Floats(op.d_weight()),
      .d_bias = at.Floats(op.d_bias()),
      .workspace = at.Workspace<float>(op.workspace(), NormBackwardWorkspaceBytes(x.rows, x.cols)),
      .layer_norm = op.layer_norm(),
      .accumulate = at.accumulate(),
      .gain_offset = GainOffset(op.zero_centered()),
      .mean_products = at.Floats(op.mean_products())});
}

Kernel Bind(const pb::HeadNorm& op, const BindContext& at) {
  std::vector<HeadNormArgs> runs;
  for (const bool keys : {false, true}) {
    runs.push_back({.in = HeadsOf(op, at, keys),
                    .bias = at.Like(op.x(), keys ? op.key_bias() : op.query_bias()),
                    .out = at.Like(op.x(), op.out())});
  }
  return InTurn(std::move(runs), op.shape(), at[op.x()], at[op.out()]);
}

Kernel Bind(const pb::HeadNormBackward& op, const BindContext& at) {
  const pb::HeadNormShape& shape = op.shape();
  const int64_t heads = at[op.x()].rows * (shape.query_heads() + shape.key_heads());
  auto* const workspace =
      at.Workspace<float>(op.workspace(), NormBackwardWorkspaceBytes(heads, shape.head_size()));
  std::vector<HeadNormBackwardArgs> runs;
  for (const bool keys : {false, true}) {
    runs.push_back({.in = HeadsOf(op, at, keys),
                    .d_out = at.Like(op.x(), op.d_out()),
                    .d_x = at.Like(op.x(), op.d_x()),
                    .d_weight = at.Floats(keys ? op.d_key_weight() : op.d_query_weight()),
                    .d_bias = at.Floats(keys ? op.d_key_bias() : op.d_query_bias()),
                    .workspace = workspace,
                    .accumulate = at.accumulate()});
  }
  return InTurn(std::move(runs), shape, at[op.d_out()], at[op.d_x()]);
}

Kernel Bind(const pb::RowDot& op, const BindContext& at) {
  return Launcher(RowDotArgs{.x = at.Rows(op.x()),
                             .y = at.Like(op.x(), op.y()),
                             .weight = at.Like(op.x(), op.weight()),
                             .out = at.Floats(op.out()),
                             .gain_offset = GainOffset(op.zero_centered() || op.weight() == kNoTensor),
                             .factor = op.factor()});
}

}  // namespace mplan::gpu
