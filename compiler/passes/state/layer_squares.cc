#include "compiler/passes/state/layer_squares.h"

#include <algorithm>

#include "schema/state.h"
#include "schema/workspace.h"

namespace mplan {

std::optional<Metric> DeclareLayerSquares(Module& module) {
  if (module.plan.logging().norms_interval() == 0) return std::nullopt;
  const Type type = {pb::F32, module.spec.model.layers + 2, 3};
  const TensorId sums = module.tensors.New("layer_sums", type, pb::Buffer::STATE);
  return Metric{
      .sums = sums,
      .totals = module.AddState(kLayerSquares, module.tensors.New("layer_squares", type, pb::Buffer::STATE))};
}

void MeasureUpdate(Builder& b, const BucketContents& contents, const pb::Bucket& bucket,
                   const BucketShard& shard, TensorId sums) {
  const Optimizer& optimizer = contents.kind.group->optimizer;
  if (!optimizer.describe) return;
  pb::MeasureUpdate op;
  op.set_gradients(shard.gradients);
  op.set_state(b.module().State(kStepState));
  op.set_master(shard.master);
  if (b.TypeOf(shard.master).dtype == pb::I16) op.set_weights(shard.weights);
  op.set_sums(sums);
  op.set_shard_axis(bucket.shard_axis());
  op.set_weight(ShareOfCopies(b.module(), contents.kind));
  op.set_weight_decay(static_cast<float>(contents.weights.front()->treatment.weight_decay));
  op.set_lr_factor(static_cast<float>(contents.weights.front()->treatment.lr_factor));
  optimizer.describe(op, shard);
  // Padding is zero, so it may count with the weight before it.
  const std::vector<int64_t> starts = WeightStarts(contents, bucket);
  for (size_t i = 0; i < starts.size(); ++i) {
    const auto row = static_cast<uint32_t>(
        std::clamp<int64_t>(contents.weights[i]->layer, -1, b.module().spec.model.layers) + 1);
    if (i > 0 && row == *op.rows().rbegin()) continue;
    if (i > 0) op.add_ends(starts[i]);
    op.add_rows(row);
  }
  op.add_ends(b.TypeOf(shard.master).cols * b.Members(bucket.shard_axis()));
  op.set_workspace(b.Workspace(MeasureUpdateWorkspaceBytes(op.rows_size())));
  *b.Emit().mutable_measure_update() = std::move(op);
}

}  // namespace mplan
