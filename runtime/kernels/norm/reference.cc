#include "runtime/kernels/elementwise/reference.h"

#include <ATen/ops/cat.h>

#include <array>

#include "runtime/kernels/fp8/reference.h"
#include "runtime/kernels/rope/reference.h"

namespace mplan::reference {
namespace {

// Of the query heads, then of the key heads.
using Pair = std::array<TensorId, 2>;

// A view of one kind of head: [token, head, element].
at::Tensor HeadsOf(const at::Tensor& rows, const pb::HeadNormShape& shape, size_t kind) {
  const int64_t size = shape.head_size();
  const int64_t first = kind == 0 ? 0 : shape.query_heads();
  const int64_t heads = kind == 0 ? shape.query_heads() : shape.key_heads();
  return rows.narrow(1, first * size, heads * size).unflatten(1, {heads, size});
}

at::Tensor Gain(const Arena& arena, TensorId weight, bool zero_centered) {
  return zero_centered ? arena.Float(weight) + 1 : arena.Float(weight);
}

struct Normalised {
  at::Tensor values;
  at::Tensor scale;
};

Normalised Normalise(const at::Tensor& heads, const pb::HeadNormShape& shape) {
  const at::Tensor deviations = shape.layer_norm() ? heads - heads.mean(2, true) : heads;
  const at::Tensor scale = (deviations.square().mean(2, true) + shape.epsilon()).rsqrt();
  return {.values = deviations * scale, .scale = scale};
}

// The Rope that is fused into the op, or its inverse.
at::Tensor Turned(const auto& op, const at::Tensor& x, bool inverse, const Arena& arena) {
  if (op.table() == kNoTensor) return x.clone();
  pb::Rope rope;
  rope.set_positions(op.positions());
  rope.set_table(op.table());
  rope.set_heads(op.shape().query_heads() + op.shape().key_heads());
  rope.set_head_size(op.shape().head_size());
  rope.set_inverse(inverse);
  const auto rounded = [&](const at::Tensor& exact) {
    return exact.to(arena[op.x()].dtype()).to(at::kFloat);
  };
  return rounded(Turn(rope, rounded(x), arena));
}

}  // namespace

void Run(const pb::Norm& op, const Arena& arena) {
  if (op.sum() != kNoTensor) arena.Store(op.sum(), DropAndAdd(op, arena));
  const at::Tensor x = arena.Float(op.sum() != kNoTensor ? op.sum() : op.x());
  const at::Tensor mean = op.layer_norm() ? x.mean(1, true) : x.new_zeros({x.size(0), 1});
  const at::Tensor deviations = op.layer_norm() ? x - mean : x;
  const at::Tensor variance =
      op.mean_squares() != kNoTensor ? arena[op.mean_squares()] : deviations.square().mean(1, true);
  const at::Tensor scale = (variance + op.epsilon()).rsqrt();
  const at::Tensor out = (deviations * scale).mul_(Gain(arena, op.weight(), op.zero_centered()));
  if (op.bias() != kNoTensor) out.add_(arena[op.bias()]);
  arena.Store(op.stats(), at::cat({mean, scale}, 1));
  if (op.scale() != kNoTensor) {
    StoreCast(CastOf(op), out, arena);
  } else {
    arena.Store(op.out(), out);
  }
}

void Run(const pb::NormBackward& op, const Arena& arena) {
  const at::Tensor d_out = arena.Float(op.d_out());
  const at::Tensor scale = arena[op.stats()].narrow(1, 1, 1);
  const at::Tensor normal = (arena.Float(op.x()) - arena[op.stats()].narrow(1, 0, 1)).mul_(scale);
  arena.Sum(op.d_weight(), (d_out * normal).sum(0));
  if (op.d_bias() != kNoTensor) arena.Sum(op.d_bias(), d_out.sum(0));

  const at::Tensor d_normal = d_out * Gain(arena, op.weight(), op.zero_centered());
  const at::Tensor along =
      op.mean_products() != kNoTensor ? arena[op.mean_products()] * scale : (d_normal * normal).mean(1, true);
  const at::Tensor d_x = d_normal - normal * along;
  if (op.layer_norm()) d_x.sub_(d_normal.mean(1, true));
  d_x.mul_(scale);
  if (op.addend() != kNoTensor) d_x.add_(arena[op.addend()]);
  arena.Store(op.d_x(), d_x);
}

void Run(const pb::RowDot& op, const Arena& arena) {
  const at::Tensor products = arena.Float(op.x()) * arena.Float(op.y());
  if (op.weight() != kNoTensor) products.mul_(Gain(arena, op.weight(), op.zero_centered()));
  arena.Store(op.out(), products.sum(1) * op.factor());
}

void Run(const pb::HeadNorm& op, const Arena& arena) {
  const Pair weights = {op.query_weight(), op.key_weight()};
  const Pair biases = {op.query_bias(), op.key_bias()};
  const at::Tensor out = arena.Float(op.x()).clone();
  for (size_t kind = 0; kind < weights.size(); ++kind) {
    if (weights.at(kind) == kNoTensor) continue;
    const at::Tensor heads = HeadsOf(out, op.shape(), kind);
    heads.copy_(Normalise(heads, op.shape()).values *
                Gain(arena, weights.at(kind), op.shape().zero_centered()));
    if (biases.at(kind) != kNoTensor) heads.add_(arena[biases.at(kind)]);
  }
  arena.Store(op.out(), Turned(op, out, /*inverse=*/false, arena));
}

void Run(const pb::HeadNormBackward& op, const Arena& arena) {
  const Pair weights = {op.query_weight(), op.key_weight()};
  const Pair d_weights = {op.d_query_weight(), op.d_key_weight()};
  const Pair d_biases = {op.d_query_bias(), op.d_key_bias()};
  const at::Tensor x = arena.Float(op.x());
  const at::Tensor d_x = Turned(op, arena.Float(op.d_out()), /*inverse=*/true, arena);
  for (size_t kind = 0; kind < weights.size(); ++kind) {
    if (weights.at(kind) == kNoTensor) continue;
    const auto [normal, scale] = Normalise(HeadsOf(x, op.shape(), kind), op.shape());
    const at::Tensor d_heads = HeadsOf(d_x, op.shape(), kind);
    arena.Sum(d_weights.at(kind), (d_heads * normal).flatten(0, 1).sum(0));
    if (d_biases.at(kind) != kNoTensor) arena.Sum(d_biases.at(kind), d_heads.flatten(0, 1).sum(0));

    const at::Tensor d_normal = d_heads * Gain(arena, weights.at(kind), op.shape().zero_centered());
    const at::Tensor d_values = d_normal - normal * (d_normal * normal).mean(2, true);
    if (op.shape().layer_norm()) d_values.sub_(d_normal.mean(2, true));
    d_heads.copy_(d_values * scale);
  }
  arena.Store(op.d_x(), d_x);
}

}  // namespace mplan::reference
