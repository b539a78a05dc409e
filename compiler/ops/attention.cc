#include <array>

#include "compiler/ops/ops.h"
#include "schema/attention_kernels.h"

namespace mplan {
namespace {

TensorId NewWorkspace(Builder& b, const pb::Attention& op, bool backward) {
  const AttentionProblem problem = {.shape = op.shape(),
                                    .queries = b.TypeOf(op.q()).rows / op.shape().batch(),
                                    .keys = b.TypeOf(op.k()).rows / op.shape().batch(),
                                    .within_documents = op.document_positions() != kNoTensor};
  return b.Workspace(AttentionWorkspaceBytes(b.module().plan, problem, backward));
}

// Keys and values travel as one tensor. Mostly they are the halves of one already.
TensorId KeysAndValues(Builder& b, const pb::Attention& op) {
  const pb::Op& maker = b.Maker(op.k()).op;
  const bool are_halves =
      maker.has_split() && maker.split().left() == op.k() && maker.split().right() == op.v();
  return are_halves ? maker.split().x() : Concat(b, op.k(), op.v());
}

// A rank attends with whole heads over whole sequences. Under context parallelism it gathers the keys and
// values, after Ulysses has traded heads for tokens in the inner group.
void Partition(pb::Attention& op, Partitioner& p) {
  Builder& b = p.builder();
  pb::AttentionShape& shape = *op.mutable_shape();
  const int64_t both_sizes = int64_t{shape.qk_size()} + shape.v_size();
  const Sharding queries = b.ShardingOf(op.q());
  for (const TensorId id : {op.q(), op.k(), op.v()}) {
    b.Require(b.ShardingOf(id).kind == queries.kind && queries.kind != Sharding::kRows,
              "needs its queries, keys and values all from column-parallel layers");
  }
  if (queries.kind == Sharding::kColumns) shape.add_head_axes(queries.axis);

  TensorId kv = KeysAndValues(b, op);
  if (b.TypeOf(op.k()).cols < shape.qk_size()) {
    b.Require(shape.qk_size() == shape.v_size(), "cannot share a head whose keys and values differ in size");
    kv = GatherHeads(b, kv, shape.qk_size());
  }
  const bool ulysses = b.Members(pb::CONTEXT_INNER) > 1;
  if (ulysses) {
    const int64_t kv_heads = b.TypeOf(kv).cols / both_sizes;
    shape.add_head_axes(pb::CONTEXT_INNER);
    if (op.sinks() != kNoTensor) shape.set_sink_axis(pb::CONTEXT_INNER);
    op.set_q(
        UlyssesScatterHeads(b, op.q(), std::array{b.TypeOf(op.q()).cols}, pb::CONTEXT_INNER, shape.batch()));
    kv = UlyssesScatterHeads(b, kv, std::array{kv_heads * shape.qk_size(), kv_heads * shape.v_size()},
                             pb::CONTEXT_INNER, shape.batch());
    if (shape.has_dropout())
      op.set_global_positions(GatherSequences(b, op.global_positions(), pb::CONTEXT_INNER, shape.batch()));
    if (op.document_positions() != kNoTensor)
      op.set_document_positions(
          GatherSequences(b, op.document_positions(), pb::CONTEXT_INNER, shape.batch()));
  }
  if (b.Members(pb::CONTEXT) > 1) {
    shape.set_context_axis(ulysses ? pb::CONTEXT_OUTER : pb::CONTEXT);
    kv = GatherSequences(b, kv, shape.context_axis(), shape.batch());
  }
  shape.set_heads(b.TypeOf(op.q()).cols / shape.qk_size());
  shape.set_kv_heads(b.TypeOf(kv).cols / both_sizes);
  if (b.Members(pb::CONTEXT) > 1 || b.TypeOf(op.k()).cols < shape.qk_size()) {
    const auto [k, v] = Split(b, kv, int64_t{shape.kv_heads()} * shape.qk_size());
    op.set_k(k);
    op.set_v(v);
  }
  Build(b, op);
  if (ulysses) op.set_out(UlyssesGatherHeads(b, op.out(), pb::CONTEXT_INNER, shape.batch()));
}

void Differentiate(const pb::Attention& op, Gradients& gradients) {
  Builder& b = gradients.builder();
  pb::AttentionBackward backward;
  backward.set_q(op.q());
  backward.set_k(op.k());
  backward.set_v(op.v());
  backward.set_global_positions(op.global_positions());
  backward.set_document_positions(op.document_positions());
  backward.set_out(op.out());
  backward.set_stats(op.stats());
  backward.set_d_out(gradients.Of(op.out()));
  backward.set_d_q(gradients.NewFor(op.q(), ".q"));
  backward.set_d_k(gradients.NewFor(op.k(), ".k"));
  backward.set_d_v(gradients.NewFor(op.v(), ".v"));
  backward.set_workspace(NewWorkspace(b, op, /*backward=*/true));
  *backward.mutable_shape() = op.shape();
  pb::Op& emitted = b.Emit();
  backward.set_sinks(op.sinks());
  backward.set_d_sinks(gradients.OfWeight(op.sinks(), emitted));
  *emitted.mutable_attention_backward() = backward;
  gradients.Give(op.q(), backward.d_q());
  gradients.Give(op.k(), backward.d_k());
  gradients.Give(op.v(), backward.d_v());
}

void Partition(pb::ShareKey& op, Partitioner& p) {
  op.set_shared(p.WithTokensOf(op.x(), op.shared()));
  Build(p.builder(), op);
}

// Each tensor rank sums the shared part's gradient over its own heads.
void Differentiate(const pb::ShareKey& op, Gradients& gradients) {
  Builder& b = gradients.builder();
  pb::ShareKeyBackward backward;
  backward.set_d_out(gradients.Of(op.out()));
  backward.set_d_x(gradients.NewFor(op.x()));
  backward.set_d_shared(gradients.NewFor(op.shared(), ".shared"));
  backward.set_own_size(op.own_size());
  if (const Sharding heads = b.ShardingOf(op.x()); heads.kind == Sharding::kColumns)
    b.tensors().SetSharding(backward.d_shared(), Sharding::Partial(heads.axis));
  *b.Emit().mutable_share_key_backward() = backward;
  gradients.Give(op.x(), backward.d_x());
  gradients.Give(op.shared(), backward.d_shared());
}

// The same heads, in another size.
Type Resized(Type heads, int64_t from, int64_t to) {
  heads.cols = heads.cols / from * to;
  for (Sharding::Part& part : heads.sharding.parts)
    part = {.whole = part.whole / from * to, .own = part.own / from * to};
  return heads;
}

}  // namespace

void Build(Builder& b, pb::Attention& op) {
  const pb::AttentionShape& shape = op.shape();
  const int64_t batch = shape.batch();
  op.set_out(b.New(Resized(b.TypeOf(op.q()), shape.qk_size(), shape.v_size())));
  op.set_stats(b.New({pb::F32, batch * shape.heads(), b.TypeOf(op.q()).rows / batch}, ".stats"));
  op.set_workspace(NewWorkspace(b, op, /*backward=*/false));
  *b.Emit().mutable_attention() = op;
}

Rules<pb::Attention> RulesOf(const pb::Attention& /*op*/) { return {Partition, Differentiate, Repeat::kNo}; }
Rules<pb::AttentionBackward> RulesOf(const pb::AttentionBackward& op) { return Derived(op); }

void Build(Builder& b, pb::ShareKey& op) {
  op.set_out(b.New(Resized(b.TypeOf(op.x()), op.own_size(), op.own_size() + b.TypeOf(op.shared()).cols)));
  *b.Emit().mutable_share_key() = op;
}

// As with RoPE, its own gradient reads nothing.
Rules<pb::ShareKey> RulesOf(const pb::ShareKey& /*op*/) {
  return {Partition, Differentiate, Repeat::kWithInput};
}
Rules<pb::ShareKeyBackward> RulesOf(const pb::ShareKeyBackward& op) { return Derived(op); }

}  // namespace mplan
