// Twins of the ops that treat each token by itself.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "runtime/kernels/random.h"
#include "runtime/kernels/reference/twins.h"
#include "schema/products.h"

namespace mplan::reference {
namespace {

// Add and Norm share these fields.
template <typename Op>
at::Tensor DropAndAdd(const Op& op, const Arena& arena) {
  at::Tensor x = arena.Float(op.x());
  if (op.bias() != kNoTensor) x = x + arena.Float(op.bias());
  if (op.dropout().probability() > 0)
    x = x * DropoutScales(op.dropout(), arena.Indices(op.token_ids()), x.size(1));
  if (op.residual() != kNoTensor) x = x + arena.Float(op.residual());
  return x;
}

template <typename Op>
at::Tensor UsedRows(const Op& op, const Arena& arena, TensorId id) {
  return op.used_rows() != kNoTensor ? arena[id].narrow(0, 0, arena[op.used_rows()].item().toLong())
                                     : arena[id];
}

template <typename Op>
void StoreActivation(const Op& op, const Arena& arena, TensorId out, const at::Tensor& value) {
  if (op.unit() != kNoTensor) {
    StoreCast({op.unit(), op.maximum(), out, op.transposed()}, value, arena);
  } else {
    UsedRows(op, arena, out).copy_(value);
  }
}

const char* Approximation(pb::Nonlinearity function) { return function == pb::GELU_TANH ? "tanh" : "none"; }

}  // namespace

at::Tensor DropoutScales(const pb::Dropout& dropout, const at::Tensor& token_ids, int64_t cols,
                         int64_t first_group) {
  const at::Tensor host_ids = token_ids.cpu().contiguous();
  const auto* ids = host_ids.data_ptr<int64_t>();
  const at::Tensor scales = at::empty({host_ids.numel(), cols}, at::kFloat);
  auto* scale = scales.data_ptr<float>();
  const float kept = 1 / (1 - dropout.probability());
  for (int64_t row = 0; row < host_ids.numel(); ++row) {
    uint32_t keeps = 0;
    for (int64_t col = 0; col < cols; ++col, keeps >>= 1) {
      if (col % kDropoutGroup == 0) {
        keeps =
            DropoutKeeps(dropout.key(), dropout.probability(), ids[row], first_group + col / kDropoutGroup);
      }
      *scale++ = (keeps & 1) != 0 ? kept : 0;
    }
  }
  return scales.to(token_ids.device());
}

void Run(const pb::Gemm& op, const Arena& arena) {
  const at::Tensor a = op.transpose_a() ? arena.Float(op.a()).t() : arena.Float(op.a());
  const at::Tensor b = op.transpose_b() ? arena.Float(op.b()).t() : arena.Float(op.b());
  const at::Tensor product = a.mm(b);
  if (op.a_unit() != kNoTensor) product.mul_(arena[op.a_unit()] * arena[op.b_unit()]);
  if (op.bias() != kNoTensor) product.add_(arena[op.bias()]);
  if (op.addend() != kNoTensor) product.add_(arena[op.addend()]);
  arena.Sum(op.out(), product);
}

void Run(const pb::Add& op, const Arena& arena) { arena.Store(op.out(), DropAndAdd(op, arena)); }

void Run(const pb::Norm& op, const Arena& arena) {
  if (op.sum() != kNoTensor) arena.Store(op.sum(), DropAndAdd(op, arena));
  const at::Tensor x = arena.Float(op.sum() != kNoTensor ? op.sum() : op.x());
  const at::Tensor mean = op.centred() ? x.mean(1, true) : x.new_zeros({x.size(0), 1});
  const at::Tensor centred = op.centred() ? x - mean : x;
  const at::Tensor scale = (centred.square().mean(1, true) + op.epsilon()).rsqrt();
  const at::Tensor out = (centred * scale).mul_(arena[op.gain()]);
  if (op.shift() != kNoTensor) out.add_(arena[op.shift()]);
  arena.Store(op.stats(), at::cat({mean, scale}, 1));
  if (op.unit() != kNoTensor) {
    StoreCast({op.unit(), op.maximum(), op.out()}, out, arena);
  } else {
    arena.Store(op.out(), out);
  }
}

void Run(const pb::NormBackward& op, const Arena& arena) {
  const at::Tensor d_out = arena.Float(op.d_out());
  const at::Tensor scale = arena[op.stats()].narrow(1, 1, 1);
  const at::Tensor normal = (arena.Float(op.x()) - arena[op.stats()].narrow(1, 0, 1)).mul_(scale);
  arena.Sum(op.d_gain(), (d_out * normal).sum(0));
  if (op.d_shift() != kNoTensor) arena.Sum(op.d_shift(), d_out.sum(0));

  const at::Tensor d_normal = d_out * arena.Float(op.gain());
  const at::Tensor d_x = d_normal - normal * (d_normal * normal).mean(1, true);
  if (op.centred()) d_x.sub_(d_normal.mean(1, true));
  d_x.mul_(scale);
  if (op.addend() != kNoTensor) d_x.add_(arena[op.addend()]);
  arena.Store(op.d_x(), d_x);
}

void Run(const pb::RopeTable& op, const Arena& arena) {
  const at::Tensor frequencies = at::tensor(at::ArrayRef(op.frequencies().data(), op.frequencies().size()));
  const at::Tensor angles = at::arange(arena[op.out()].size(0), at::kFloat).outer(frequencies);
  arena.Store(op.out(), at::cat({angles.cos(), angles.sin()}, 1));
}

void Run(const pb::Rope& op, const Arena& arena) {
  const at::Tensor table = arena[op.table()].index_select(0, arena.Indices(op.positions())).unsqueeze(1);
  const int64_t half = table.size(2) / 2;
  const at::Tensor cos = table.narrow(2, 0, half);
  const at::Tensor sin = table.narrow(2, half, half) * (op.inverse() ? -1 : 1);

  const at::Tensor out = arena.Float(op.x()).clone();
  const int64_t head_size = op.head_size() > 0 ? op.head_size() : 2 * half;
  const at::Tensor heads = out.narrow(1, 0, head_size * op.heads()).unflatten(1, {op.heads(), head_size});
  const at::Tensor pairs = heads.narrow(2, 0, 2 * half).unflatten(2, {2, half});
  const at::Tensor first = pairs.select(2, 0);
  const at::Tensor second = pairs.select(2, 1);
  pairs.copy_(at::stack({first * cos - second * sin, second * cos + first * sin}, 2));
  if (op.unit() != kNoTensor)
    return StoreCast({op.unit(), op.maximum(), op.out(), op.transposed()}, out, arena);
  arena.Store(op.out(), out);
}

void Run(const pb::Activation& op, const Arena& arena) {
  const at::Tensor x = UsedRows(op, arena, op.x()).to(at::kFloat);
  if (op.function() == pb::SWIGLU) {
    const auto halves = x.chunk(2, 1);
    StoreActivation(op, arena, op.out(), at::silu(halves[0]).mul_(halves[1]));
  } else {
    StoreActivation(op, arena, op.out(), at::gelu(x, Approximation(op.function())));
  }
}

void Run(const pb::ActivationBackward& op, const Arena& arena) {
  const at::Tensor x = UsedRows(op, arena, op.x()).to(at::kFloat);
  const at::Tensor d_out = UsedRows(op, arena, op.d_out()).to(at::kFloat);
  if (op.function() == pb::SWIGLU) {
    const auto halves = x.chunk(2, 1);
    StoreActivation(
        op, arena, op.d_x(),
        at::cat({at::silu_backward(d_out * halves[1], halves[0]), at::silu(halves[0]).mul_(d_out)}, 1));
  } else {
    StoreActivation(op, arena, op.d_x(), at::gelu_backward(d_out, x, Approximation(op.function())));
  }
}

void Run(const pb::SwigluGemm& op, const Arena& arena) {
  Run(ProductOf(op), arena);
  Run(ActivationOf(op), arena);
}

void Run(const pb::SwigluGemmBackward& op, const Arena& arena) {
  Run(ProductOf(op), arena);
  Run(ActivationOf(op), arena);
}

}  // namespace mplan::reference
