#include <algorithm>

#include "runtime/kernels/attention/flash.h"
#include "runtime/kernels/attention/head_run.h"
#include "runtime/kernels/attention/kernels.h"
#include "runtime/kernels/attention/operands.h"
#include "runtime/kernels/movement/kernels.h"

namespace mplan::gpu {
namespace {

HeadRows ToHeadRows(const View& view) { return {view.data, view.stride}; }

FlashArgs FlashArgsOf(const AttentionOperands& operands, const FlashWorkspace& layout, std::byte* workspace,
                      const BindContext& at) {
  const pb::AttentionShape& shape = operands.shape;
  const AttentionProblem problem = operands.Problem();
  const bool in_pieces = problem.keys > problem.queries;
  const auto [early, late] = PieceStarts(problem, at.rank());
  const auto side = [&](int64_t rows, int64_t ranges, int64_t spans) {
    return FlashSide{static_cast<int>(rows), reinterpret_cast<Seen*>(workspace + ranges),
                     reinterpret_cast<Span*>(workspace + spans)};
  };
  const auto gradient = [&](const View& whole, int64_t partial) {
    return layout.splits > 1 ? HeadRows{workspace + partial, whole.cols * layout.splits} : ToHeadRows(whole);
  };
  return {.tensor_cores = at.tensor_cores(),
          .type = ToType(operands.q.dtype),
          .batch = static_cast<int>(shape.batch()),
          .heads = static_cast<int>(shape.heads()),
          .kv_heads = static_cast<int>(shape.kv_heads()),
          .qk_size = static_cast<int>(shape.qk_size()),
          .v_size = static_cast<int>(shape.v_size()),
          .scale = static_cast<float>(shape.scale()),
          .window = static_cast<int>(std::min<int64_t>(shape.window(), problem.keys)),
          .piece_length = static_cast<int>(in_pieces ? problem.queries / 2 : problem.queries),
          .piece_starts = {static_cast<int>(early), static_cast<int>(late)},
          .document_positions = operands.document_positions.As<int32_t>(),
          .dropout = {.probability = shape.dropout().probability(),
                      .key = shape.dropout().key(),
                      .first_head = HeadRun(shape, at.rank()) * shape.heads(),
                      .global_positions = operands.global_positions},
          .queries = side(problem.queries, layout.query_ranges, layout.query_spans),
          .keys = side(problem.keys, layout.key_ranges, layout.key_spans),
          .q = ToHeadRows(operands.q),
          .k = ToHeadRows(operands.k),
          .v = ToHeadRows(operands.v),
          .out = ToHeadRows(operands.out),
          .stats = operands.stats.As<float>(),
          .d_out = ToHeadRows(operands.d_out),
          .d_q = ToHeadRows(operands.d_q),
          .d_k = gradient(operands.d_k, layout.partial_d_k),
          .d_v = gradient(operands.d_v, layout.partial_d_v),
          .splits = static_cast<int>(layout.splits),
          .row_terms = reinterpret_cast<RowTerms*>(workspace + layout.row_terms)};
}

Kernel BindFlash(const AttentionOperands& operands, TensorId workspace, const BindContext& at) {
  const FlashWorkspace layout = LayOutFlashWorkspace(operands.Problem(), operands.backward());
  const FlashArgs args = FlashArgsOf(operands, layout, at.Workspace<std::byte>(workspace, layout.bytes), at);
  if (args.splits == 1) return Launcher(args);
  const auto sum = [&args](const HeadRows& partials, const View& whole, int size) {
    return SumHeadsArgs{.type = args.type,
                        .x = partials,
                        .out = ToHeadRows(whole),
                        .rows = whole.rows,
                        .heads = args.kv_heads,
                        .size = size,
                        .terms = args.splits,
                        .pitch = size};
  };
  return Launcher(args, sum(args.d_k, operands.d_k, args.qk_size), sum(args.d_v, operands.d_v, args.v_size));
}

Kernel Then(Kernel first, const auto& args) {
  return {.launch = [launch = std::move(first.launch), args](Stream stream) {
    launch(stream);
    Launch(args, ToCuda(stream));
  }};
}

// Were the backward pass to take q and k as they came, its weights would not be the forward pass's, and with
// large scores would sum to far more than 1.
Kernel BindInFp8(const AttentionOperands& operands, const BindContext& at) {
  const bool backward = operands.backward();
  const RoundingWorkspace layout = LayOutRoundingWorkspace(operands.Problem(), backward);
  if (std::ssize(operands.workspace) < layout.bytes)
    throw NoKernel("the plan leaves FP8 attention no workspace");
  std::byte* const start = operands.workspace.data();
  const auto move_to = [&](View& view, int64_t offset) {
    view = {start + offset, backward ? pb::BF16 : pb::E4M3, view.rows, view.cols, view.cols};
    return view.data;
  };
  RoundOperandsArgs round = {.rows = operands.q.rows,
                             .widens = backward,
                             .partials = reinterpret_cast<float*>(start + layout.partials),
                             .scales = reinterpret_cast<Fp8AttentionScales*>(start + layout.scales)};
  AttentionOperands rounded = operands;
  rounded.workspace = operands.workspace.subspan(layout.bytes);
  for (int i = 0; View* view : {&rounded.q, &rounded.k, &rounded.v}) {
    round.operands[i] = {ToHeadRows(*view), view->cols, move_to(*view, layout.operands[i])};
    ++i;
  }
  if (!backward) {
    move_to(rounded.out, layout.out);
    rounded.scales = round.scales;
  }
  const Kernel kernel = {.launch = [round, attend = BindCudnn(rounded, at).launch](Stream stream) {
    Launch(round, ToCuda(stream));
    attend(stream);
  }};
  return backward ? kernel
                  : Then(kernel, WidenResultArgs{rounded.out.data, round.scales, ToMatrix(operands.out)});
}

LargestScoresArgs LargestScoresOf(const pb::Attention& op, const AttentionOperands& operands,
                                  const RowStats& stats, const BindContext& at) {
  const pb::AttentionShape& shape = op.shape();
  const auto [early, late] = PieceStarts(operands.Problem(), at.rank());
  return {.type = ToType(operands.q.dtype),
          .q = ToHeadRows(operands.q),
          .k = ToHeadRows(operands.k),
          .stats = stats,
          .keys = operands.Problem().keys,
          .kv_heads = shape.kv_heads(),
          .size = shape.qk_size(),
          .scale = static_cast<float>(shape.scale()),
          .window = shape.window(),
          .early_start = early,
          .late_start = late,
          .document_positions = operands.document_positions.As<int32_t>(),
          .limit = op.score_limit(),
          .largest = at.Floats(op.largest_scores()) + HeadRun(shape, at.rank()) * shape.heads()};
}

Kernel BindEither(const auto& op, const BindContext& at) {
  const AttentionOperands operands(op, at);
  const AttentionProblem problem = operands.Problem();
  const bool takes_cudnn = TakesCudnn(at.rank().plan(), problem);
  const pb::AttentionShape& shape = op.shape();
  if (shape.fp8() && !takes_cudnn) throw NoKernel("only cuDNN has FP8 attention");
  Kernel kernel = takes_cudnn ? (shape.fp8() ? BindInFp8 : BindCudnn)(operands, at)
                              : BindFlash(operands, op.workspace(), at);
  const RowStats stats = {
      .data = operands.stats.As<float>(),
      .batch = shape.batch(),
      .heads = shape.heads(),
      .queries = problem.queries,
      .piece_length = takes_cudnn && problem.keys > problem.queries ? problem.queries / 2 : problem.queries};
  if constexpr (requires { op.largest_scores(); }) {
    if (op.largest_scores() != kNoTensor)
      kernel = Then(std::move(kernel), LargestScoresOf(op, operands, stats, at));
  }
  if (op.sinks() == kNoTensor) return kernel;

  SinkArgs sinks{.sinks = at.Like(op.q(), op.sinks()),
                 .first_head = at.rank().Coordinate(shape.sink_axis()) * int64_t{shape.heads()},
                 .out = at.Rows(op.out()),
                 .stats = stats};
  if constexpr (requires { op.d_sinks(); }) {
    sinks.d_out = at.Rows(op.d_out());
    sinks.d_sinks = at.Floats(op.d_sinks());
    sinks.accumulate = at.accumulate();
    sinks.partials = at.Workspace<float>(op.workspace(), kSinkPartials * sinks.sinks.cols * 4);
  }
  return Then(std::move(kernel), sinks);
}

}  // namespace

Kernel Bind(const pb::Attention& op, const BindContext& at) { return BindEither(op, at); }
Kernel Bind(const pb::AttentionBackward& op, const BindContext& at) { return BindEither(op, at); }

Kernel Bind(const pb::ShareKey& op, const BindContext& at) {
  return Launcher(ShareKeyArgs{.x = at.Rows(op.x()),
                               .shared = at.Like(op.x(), op.shared()),
                               .out = at.Like(op.x(), op.out()),
                               .own_size = op.own_size()});
}

Kernel Bind(const pb::ShareKeyBackward& op, const BindContext& at) {
  const View d_out = at[op.d_out()];
  const View d_x = at.Typed(op.d_x(), d_out.dtype);
  const View d_shared = at.Typed(op.d_shared(), d_out.dtype);
  const int64_t heads = d_x.cols / op.own_size();
  const int64_t head_size = d_shared.cols + op.own_size();
  const int64_t bytes = ElementBytes(d_out.dtype);
  return Launcher(CopyArgs{.x = d_out.data + d_shared.cols * bytes,
                           .out = d_x.data,
                           .rows = d_x.rows * heads,
                           .width = op.own_size() * bytes,
                           .x_stride = head_size * bytes,
                           .out_stride = op.own_size() * bytes},
                  SumHeadsArgs{.type = ToType(d_out.dtype),
                               .x = ToHeadRows(d_out),
                               .out = ToHeadRows(d_shared),
                               .rows = d_out.rows,
                               .heads = 1,
                               .size = d_shared.cols,
                               .terms = heads,
                               .pitch = head_size});
}

}  // namespace mplan::gpu
