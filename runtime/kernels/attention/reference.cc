// Attention with its whole matrix of scores in memory.

#include "runtime/kernels/elementwise/reference.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <limits>
#include <vector>

#include "runtime/kernels/attention/head_run.h"
#include "runtime/kernels/random.h"
#include "schema/fp8_scale.h"
#include "support/units.h"

namespace mplan::reference {
namespace {

// From one row a token to [batch, head, position, element], and back.
at::Tensor ToHeads(const at::Tensor& rows, int64_t batch, int64_t heads) {
  return rows.unflatten(1, {heads, -1}).unflatten(0, {batch, -1}).transpose(1, 2);
}

at::Tensor ToRows(const at::Tensor& heads) { return heads.transpose(1, 2).flatten(2).flatten(0, 1); }

// To E4M3 and back, with the scale that fits `measure`.
at::Tensor Rounded(const at::Tensor& x, const at::Tensor& measure) {
  const float scale = Fp8ScaleFor(measure.abs().max().item<float>(), kLargestE4m3);
  return (x / scale).clamp(-kLargestE4m3, kLargestE4m3).to(at::kFloat8_e4m3fn).to(at::kFloat) * scale;
}

// Attention and AttentionBackward share the fields that this reads.
template <typename Op>
class Inputs {
 public:
  Inputs(const Op& op, const Arena& arena) : op_(op), shape_(op.shape()), arena_(arena) {
    const auto read = [this](TensorId id, int64_t heads) {
      const at::Tensor rows = arena_.Float(id);
      return ToHeads(shape_.fp8() ? Rounded(rows, rows) : rows, shape_.batch(), heads);
    };
    queries = read(op.q(), shape_.heads());
    keys = read(op.k(), shape_.kv_heads()).repeat_interleave(Sharing(), 1);
    values = read(op.v(), shape_.kv_heads()).repeat_interleave(Sharing(), 1);
  }

  int64_t Sharing() const { return shape_.heads() / shape_.kv_heads(); }
  double Scale() const { return shape_.scale(); }

  at::Tensor MaskedScores() const {
    const at::Tensor key_positions = at::arange(keys.size(2), at::device(arena_.device()));
    at::Tensor query_positions = key_positions;
    if (const int64_t members = arena_.rank().GroupSize(shape_.context_axis()); members > 1) {
      const at::Tensor pieces = key_positions.view({2 * members, -1});
      const int64_t member = arena_.rank().Coordinate(shape_.context_axis());
      query_positions = at::cat({pieces[member], pieces[2 * members - 1 - member]});
    }
    const at::Tensor distances = query_positions.unsqueeze(1) - key_positions;
    at::Tensor unseen = distances < 0;
    if (shape_.window() > 0) unseen.logical_or_(distances >= int64_t{shape_.window()});
    if (op_.document_positions() != kNoTensor)
      unseen =
          unseen.logical_or(distances > arena_[op_.document_positions()].view({shape_.batch(), 1, -1, 1}));
    return (queries * Scale())
        .matmul(keys.transpose(2, 3))
        .masked_fill_(unseen, -std::numeric_limits<float>::infinity());
  }

  // With sinks, each row of scores ends with its head's.
  at::Tensor Scores() const {
    at::Tensor scores = MaskedScores();
    if (op_.sinks() == kNoTensor) return scores;
    const at::Tensor sinks = OwnHeads(arena_.Float(op_.sinks())).view({1, -1, 1, 1});
    return at::cat({scores, sinks.expand({scores.size(0), -1, scores.size(2), 1})}, 3);
  }

  // Without the sink's.
  at::Tensor OfKeys(const at::Tensor& weights) const { return weights.narrow(3, 0, keys.size(2)); }

  // Of the sinks, or of their gradient.
  at::Tensor OwnHeads(const at::Tensor& all) const {
    return all.view({-1, shape_.heads()})[arena_.rank().Coordinate(shape_.sink_axis())];
  }

  // Applies the same mask each time.
  at::Tensor Drop(const at::Tensor& weights) {
    if (shape_.dropout().probability() == 0) return weights;
    if (!scales_.defined()) scales_ = MakeScales();
    return weights * scales_;
  }

  at::Tensor queries;
  at::Tensor keys;  // One for each query head, as are the values.
  at::Tensor values;

 private:
  at::Tensor MakeScales() const {
    const int64_t run = HeadRun(shape_, arena_.rank());
    const at::Tensor global_positions = arena_.Indices(op_.global_positions());
    const int64_t length = keys.size(2);
    std::vector<at::Tensor> heads;
    for (int64_t head = run * shape_.heads(); head < (run + 1) * shape_.heads(); ++head) {
      heads.push_back(
          DropoutScales(shape_.dropout(), global_positions, length, head * CeilDiv(length, kDropoutGroup))
              .unflatten(0, {shape_.batch(), -1}));
    }
    return at::stack(heads, 1);
  }

  const Op& op_;
  const pb::AttentionShape& shape_;
  const Arena& arena_;
  at::Tensor scales_;
};

}  // namespace

void Run(const pb::Attention& op, const Arena& arena) {
  Inputs inputs(op, arena);
  const at::Tensor scores = inputs.Scores();
  if (op.largest_scores() != kNoTensor) {
    const at::Tensor own =
        arena[op.largest_scores()].view({-1, op.shape().heads()})[HeadRun(op.shape(), arena.rank())];
    const at::Tensor largest = inputs.OfKeys(scores).amax({0, 2, 3});
    own.copy_(own.maximum(largest).where(largest > op.score_limit(), own));
  }
  const at::Tensor weights = scores.softmax(3);
  // The largest weight is exp(largest score - log-sum-exp), and cannot underflow.
  arena.Store(op.stats(), scores.amax(3) - weights.amax(3).log());
  const at::Tensor out = ToRows(inputs.Drop(inputs.OfKeys(weights)).matmul(inputs.values));
  arena.Store(op.out(), op.shape().fp8() ? Rounded(out, arena.Float(op.v())) : out);
}

void Run(const pb::AttentionBackward& op, const Arena& arena) {
  Inputs inputs(op, arena);
  const at::Tensor d_out = ToHeads(arena.Float(op.d_out()), op.shape().batch(), op.shape().heads());
  const at::Tensor all_weights = inputs.Scores().softmax(3);
  const at::Tensor weights = inputs.OfKeys(all_weights);
  const at::Tensor d_weights = inputs.Drop(d_out.matmul(inputs.values.transpose(2, 3)));
  const at::Tensor expected = (d_weights * weights).sum(3, true);
  const at::Tensor d_scores = d_weights.sub_(expected).mul_(weights);
  if (op.d_sinks() != kNoTensor) {
    const at::Tensor d_sinks = expected.new_zeros(arena[op.d_sinks()].sizes());
    inputs.OwnHeads(d_sinks).sub_((all_weights.narrow(3, -1, 1) * expected).sum({0, 2, 3}));
    arena.Sum(op.d_sinks(), d_sinks);
  }

  const auto sum_sharers = [&](const at::Tensor& heads) {
    return ToRows(heads.unflatten(1, {-1, inputs.Sharing()}).sum(2));
  };
  const at::Tensor d_queries = ToRows(d_scores.matmul(inputs.keys) * inputs.Scale());
  const at::Tensor d_keys = sum_sharers(d_scores.transpose(2, 3).matmul(inputs.queries) * inputs.Scale());
  const at::Tensor d_values = sum_sharers(inputs.Drop(weights).transpose(2, 3).matmul(d_out));
  arena.Store(op.d_q(), d_queries);
  arena.Store(op.d_k(), d_keys);
  arena.Store(op.d_v(), d_values);
}

void Run(const pb::ShareKey& op, const Arena& arena) {
  const at::Tensor own = arena[op.x()].unflatten(1, {-1, op.own_size()});
  arena.Store(op.out(), at::cat({arena[op.shared()].unsqueeze(1).expand({-1, own.size(1), -1}), own}, 2));
}

void Run(const pb::ShareKeyBackward& op, const Arena& arena) {
  const int64_t shared = arena[op.d_shared()].size(1);
  const at::Tensor d_heads = arena.Float(op.d_out()).unflatten(1, {-1, shared + op.own_size()});
  arena.Store(op.d_shared(), d_heads.narrow(2, 0, shared).sum(1));
  arena.Store(op.d_x(), d_heads.narrow(2, shared, op.own_size()));
}

}  // namespace mplan::reference
