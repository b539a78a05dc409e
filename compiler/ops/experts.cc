// The ops on rows that are sorted by expert.

#include "compiler/ops/ops.h"
#include "schema/workspace.h"

namespace mplan {
namespace {

Type SortedType(const Builder& b, TensorId like, TensorId rows) {
  const Type pairs = b.TypeOf(rows);
  return {.dtype = b.TypeOf(like).dtype,
          .rows = pairs.indexed_rows > 0 ? pairs.indexed_rows : pairs.rows * pairs.cols,
          .cols = b.TypeOf(like).cols,
          .offsets = pairs.indexes};
}

int64_t Groups(const Builder& b, TensorId offsets) { return b.TypeOf(offsets).cols - 1; }

pb::GroupedGemm& EmitGroupedGemm(Builder& b, TensorId x, TensorId matrices, const Type& out) {
  pb::GroupedGemm& op = *b.Emit().mutable_grouped_gemm();
  op.set_x(x);
  op.set_offsets(out.offsets);
  op.set_matrices(matrices);
  op.set_out(b.New(out));
  return op;
}

void Differentiate(const pb::Permute& op, Gradients& gradients) {
  gradients.Give(op.x(),
                 Unpermute(gradients.builder(), gradients.Of(op.out()), op.rows(), kNoTensor, op.of_pairs()));
}

// The parts of y have one gradient between them, which the all-to-all then sends to each part's maker.
void Differentiate(const pb::Unpermute& op, Gradients& gradients) {
  Builder& b = gradients.builder();
  if (op.weights() == kNoTensor) return gradients.Give(op.y(), Permute(b, gradients.Of(op.out()), op.rows()));
  pb::UnpermuteBackward backward;
  backward.set_y(op.y());
  backward.set_rows(op.rows());
  backward.set_weights(op.weights());
  backward.set_d_out(gradients.Of(op.out()));
  backward.set_d_y(b.New(SortedType(b, op.y(), op.rows())));
  backward.set_d_weights(gradients.NewFor(op.weights(), ".weights"));
  *b.Emit().mutable_unpermute_backward() = backward;
  gradients.Give(op.y(), backward.d_y());
  gradients.Give(op.weights(), backward.d_weights());
}

void Differentiate(const pb::GroupedGemm& op, Gradients& gradients) {
  Builder& b = gradients.builder();
  const TensorId d_out = gradients.Of(op.out());
  Type input = b.TypeOf(op.x());
  if (const Sharding matrices = b.ShardingOf(op.matrices()); matrices.kind == Sharding::kRows)
    input.sharding = Sharding::Partial(matrices.axis);
  pb::GroupedGemm& d_x = EmitGroupedGemm(b, d_out, op.matrices(), input);
  d_x.set_backward(true);
  gradients.Give(op.x(), d_x.out());

  pb::Op& emitted = b.Emit();
  pb::GroupedWeightGradient& d_weights = *emitted.mutable_grouped_weight_gradient();
  d_weights.set_d_out(d_out);
  d_weights.set_x(op.x());
  d_weights.set_offsets(op.offsets());
  d_weights.set_d_matrices(gradients.OfWeight(op.matrices(), emitted));
  d_weights.set_d_bias(gradients.OfWeight(op.bias(), emitted));
  if (op.bias() != kNoTensor)
    d_weights.set_workspace(
        b.Workspace(GroupedBiasWorkspaceBytes(Groups(b, op.offsets()), b.TypeOf(d_out).cols)));
}

}  // namespace

TensorId Permute(Builder& b, TensorId x, TensorId rows, bool of_pairs) {
  Type sorted = SortedType(b, x, rows);
  if (of_pairs) sorted.cols = 1;
  pb::Permute& op = *b.Emit().mutable_permute();
  op.set_x(x);
  op.set_rows(rows);
  op.set_out(b.New(sorted));
  op.set_of_pairs(of_pairs);
  return op.out();
}

Rules<pb::Permute> RulesOf(const pb::Permute& /*op*/) { return {NotInModels, Differentiate, Repeat::kYes}; }

TensorId Unpermute(Builder& b, TensorId y, TensorId rows, TensorId weights, bool of_pairs) {
  b.Require(b.TypeOf(y).offsets == b.TypeOf(rows).indexes, "takes rows that were sorted in another way");
  pb::Unpermute& op = *b.Emit().mutable_unpermute();
  op.set_y(y);
  op.set_rows(rows);
  op.set_weights(weights);
  op.set_out(b.New(b.TypeOf(rows).PerToken(b.TypeOf(y).dtype, b.TypeOf(of_pairs ? rows : y).cols)));
  op.set_of_pairs(of_pairs);
  return op.out();
}

Rules<pb::Unpermute> RulesOf(const pb::Unpermute& /*op*/) {
  return {NotInModels, Differentiate, Repeat::kNo};
}
Rules<pb::UnpermuteBackward> RulesOf(const pb::UnpermuteBackward& op) { return Derived(op); }

TensorId GroupedLinear(Builder& b, TensorId x, TensorId matrices, TensorId bias) {
  Type out = b.TypeOf(x);
  b.Require(out.offsets != kNoTensor, "needs rows that are sorted by expert");
  out.cols = b.TypeOf(matrices).rows / Groups(b, out.offsets);
  out.sharding = LinearSharding(b, x, matrices);
  b.Require(bias == kNoTensor || out.sharding.kind != Sharding::kPartial,
            "would add its bias on several ranks");
  pb::GroupedGemm& op = EmitGroupedGemm(b, x, matrices, out);
  op.set_bias(bias);
  return op.out();
}

Rules<pb::GroupedGemm> RulesOf(const pb::GroupedGemm& /*op*/) {
  return {NotInModels, Differentiate, Repeat::kNo};
}
Rules<pb::GroupedWeightGradient> RulesOf(const pb::GroupedWeightGradient& op) { return Derived(op); }
Rules<pb::GroupedSwigluGemm> RulesOf(const pb::GroupedSwigluGemm& op) { return Derived(op); }
Rules<pb::GroupedSwigluGemmBackward> RulesOf(const pb::GroupedSwigluGemmBackward& op) { return Derived(op); }
Rules<pb::ListTokens> RulesOf(const pb::ListTokens& op) { return Derived(op); }

}  // namespace mplan
