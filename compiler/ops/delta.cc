// Gated DeltaNet.

#include <array>

#include "compiler/ops/ops.h"
#include "schema/delta_workspace.h"

namespace mplan {
namespace {

// In fp32 the reference kernel runs, which needs none.
TensorId NewWorkspace(Builder& b, const pb::DeltaNet& op, bool backward) {
  const Type x = b.TypeOf(op.x());
  return x.dtype == pb::F32 ? kNoTensor
                            : b.Workspace(LayOutDeltaNetWorkspace(op.shape(), x.rows, backward).bytes);
}

void KeepShare(pb::DeltaNetShape& shape, int64_t members) {
  shape.set_key_heads(shape.key_heads() / members);
  shape.set_value_heads(shape.value_heads() / members);
}

// The state runs through whole sequences, so all context ranks trade their tokens for heads.
void Partition(pb::DeltaNet& op, Partitioner& p) {
  Builder& b = p.builder();
  pb::DeltaNetShape& shape = *op.mutable_shape();
  const Sharding heads = b.ShardingOf(p.AsItIs(op.x()));
  b.Require(heads.kind != Sharding::kRows && b.ShardingOf(op.gates()).kind == heads.kind,
            "needs its inputs all from column-parallel layers");
  KeepShare(shape, b.Members(heads.axis));
  if (b.Members(pb::CONTEXT) == 1) return Build(b, op);

  if (op.document_positions() != kNoTensor)
    op.set_document_positions(GatherSequences(b, op.document_positions(), pb::CONTEXT, shape.batch()));
  const int64_t keys = int64_t{shape.key_heads()} * shape.key_size();
  const int64_t gates = shape.value_heads();
  op.set_x(UlyssesScatterHeads(b, op.x(), std::array{keys, keys, gates * shape.value_size()}, pb::CONTEXT,
                               shape.batch()));
  op.set_gates(UlyssesScatterHeads(b, op.gates(), std::array{gates, gates}, pb::CONTEXT, shape.batch()));
  KeepShare(shape, b.Members(pb::CONTEXT));
  shape.set_head_axis(pb::CONTEXT);
  Build(b, op);
  op.set_out(UlyssesGatherHeads(b, op.out(), pb::CONTEXT, shape.batch()));
}

void Differentiate(const pb::DeltaNet& op, Gradients& gradients) {
  const TensorId d_out = gradients.Of(op.out());
  pb::Op& emitted = gradients.builder().Emit();
  pb::DeltaNetBackward& backward = *emitted.mutable_delta_net_backward();
  backward.set_x(op.x());
  backward.set_gates(op.gates());
  backward.set_filters(op.filters());
  backward.set_a_log(op.a_log());
  backward.set_dt_bias(op.dt_bias());
  backward.set_document_positions(op.document_positions());
  backward.set_d_out(d_out);
  const TensorId d_x = gradients.NewFor(op.x());
  const TensorId d_gates = gradients.NewFor(op.gates(), ".gates");
  backward.set_d_x(d_x);
  backward.set_d_gates(d_gates);
  backward.set_d_filters(gradients.OfWeight(op.filters(), emitted));
  backward.set_d_a_log(gradients.OfWeight(op.a_log(), emitted));
  backward.set_d_dt_bias(gradients.OfWeight(op.dt_bias(), emitted));
  backward.set_workspace(NewWorkspace(gradients.builder(), op, /*backward=*/true));
  *backward.mutable_shape() = op.shape();
  gradients.Give(op.x(), d_x);
  gradients.Give(op.gates(), d_gates);
}

}  // namespace

void Build(Builder& b, pb::DeltaNet& op) {
  Type out = b.TypeOf(op.x());
  out.cols = int64_t{op.shape().value_heads()} * op.shape().value_size();
  if (!out.sharding.parts.empty()) out.sharding.parts = {out.sharding.parts.back()};
  op.set_out(b.New(out));
  op.set_workspace(NewWorkspace(b, op, /*backward=*/false));
  *b.Emit().mutable_delta_net() = op;
}

Rules<pb::DeltaNet> RulesOf(const pb::DeltaNet& /*op*/) { return {Partition, Differentiate, Repeat::kNo}; }
Rules<pb::DeltaNetBackward> RulesOf(const pb::DeltaNetBackward& op) { return Derived(op); }

}  // namespace mplan
