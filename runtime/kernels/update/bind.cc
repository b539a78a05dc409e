#include "runtime/kernels/update/bind.h"

#include <vector>

#include "runtime/kernels/movement/kernels.h"
#include "runtime/kernels/update_rule.h"
#include "schema/segments.h"
#include "schema/workspace.h"

namespace mplan::gpu {

Kernel Bind(const pb::PrepareUpdate& op, const BindContext& at) {
  return Launcher(PrepareUpdateArgs{.rule = MakeUpdateRule(at.rank().plan().optimizer()),
                                    .squares = at.Floats(op.squares()),
                                    .state = at[op.state()].As<StepState>(),
                                    .ignored = at.Floats(op.ignored()),
                                    .seq_length = at.rank().plan().training().seq_length()});
}

Kernel Bind(const pb::AdamW& op, const BindContext& at) {
  for (const TensorId id : {op.gradients(), op.exp_avg(), op.exp_avg_sq()}) {
    if (at[id].dtype != pb::BF16) at.Typed(id, pb::F32);
  }
  return Launcher(AdamWArgs{.gradients = at.Rows(op.gradients()),
                            .state = at[op.state()].As<StepState>(),
                            .master = MasterOf(op, at),
                            .exp_avg = at.Rows(op.exp_avg()),
                            .exp_avg_sq = at.Rows(op.exp_avg_sq()),
                            .weights = RoundedCopyOf(op, at),
                            .count = at[op.master()].elements(),
                            .beta1 = op.beta1(),
                            .beta2 = op.beta2(),
                            .epsilon = static_cast<float>(op.epsilon()),
                            .weight_decay = op.weight_decay(),
                            .seed = at.rank().plan().data().seed(),
                            .lr_factor = op.has_lr_factor() ? op.lr_factor() : 1,
                            .checksums = at.Checksums(op.checksums())});
}

Kernel Bind(const pb::MeasureUpdate& op, const BindContext& at) {
  const int64_t count = at[op.master()].elements();
  return Launcher(MeasureUpdateArgs{
      .update = {.gradients = at.Rows(op.gradients()),
                 .state = at[op.state()].As<StepState>(),
                 .master = MasterOf(op, at),
                 .exp_avg = at.Rows(op.exp_avg()),
                 .exp_avg_sq = at.Rows(op.exp_avg_sq()),
                 .count = count,
                 .beta1 = op.beta1(),
                 .beta2 = op.beta2(),
                 .epsilon = static_cast<float>(op.epsilon()),
                 .weight_decay = op.weight_decay(),
                 .lr_factor = op.lr_factor()},
      .direction = at.Rows(op.direction()),
      .sums = at.Floats(op.sums()),
      .partials = at.Workspace<double>(op.workspace(), MeasureUpdateWorkspaceBytes(op.rows_size())),
      .start = at.rank().Coordinate(op.shard_axis()) * count,
      .ends = at.Upload(op.ends()),
      .rows = at.Upload(op.rows()),
      .runs = op.rows_size(),
      .weight = op.weight(),
      .interval = static_cast<int64_t>(at.rank().plan().logging().norms_interval())});
}

Kernel Bind(const pb::ClipHeads& op, const BindContext& at) {
  return Launcher(ClipHeadsArgs{.largest_scores = at.Floats(op.largest_scores()),
                                .state = at[op.state()].As<StepState>(),
                                .master = MasterOf(op, at),
                                .weights = RoundedCopyOf(op, at),
                                .checksums = at.Checksums(op.checksums()),
                                .rows = ClippedRowsOf(op, at.rank(), at[op.master()].elements())});
}

Kernel Bind(const pb::Initialize& op, const BindContext& at) {
  const View out = at[op.out()];
  std::vector<InitializeArgs> runs;
  for (const Segment& segment :
       Segments(at.rank(), at.rank().program().buckets(static_cast<int>(op.bucket())), op.shard_only())) {
    const pb::Parameter& parameter = at.rank().plan().parameters(segment.parameter);
    const auto cols = static_cast<int64_t>(parameter.cols());
    runs.push_back({.out = out.data + segment.offset * ElementBytes(out.dtype),
                    .type = out.dtype == pb::I16 ? Type::kBf16 : ToType(out.dtype),
                    .count = segment.count,
                    .first = segment.first,
                    .box_cols = segment.box_cols,
                    .corner = segment.box_row * cols + segment.box_col,
                    .parameter_cols = cols,
                    .key = parameter.key(),
                    .mean = parameter.mean(),
                    .deviation = parameter.deviation(),
                    .uniform = parameter.uniform(),
                    .remainders = out.dtype == pb::I16});
  }
  return {.launch = [zero = ZeroArgs{out.data, out.bytes()}, runs](Stream stream) {
    Launch(zero, ToCuda(stream));
    for (const InitializeArgs& run : runs) Launch(run, ToCuda(stream));
  }};
}

Kernel Bind(const pb::SignUpdate& op, const BindContext& at) {
  return Launcher(SignUpdateArgs{.gradients = at.Floats(op.gradients()),
                                 .state = at[op.state()].As<StepState>(),
                                 .weights = at.Floats(op.weights()),
                                 .count = at[op.weights()].elements(),
                                 .rate = op.rate(),
                                 .checksums = at.Checksums(op.checksums())});
}

}  // namespace mplan::gpu
