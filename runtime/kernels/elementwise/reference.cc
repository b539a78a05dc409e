#include "runtime/kernels/elementwise/reference.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "runtime/kernels/fp8/reference.h"
#include "runtime/kernels/random.h"

namespace mplan::reference {
namespace {

template <typename Op>
at::Tensor UsedRows(const Op& op, const Arena& arena, TensorId id) {
  return op.used_rows() != kNoTensor ? arena[id].narrow(0, 0, arena[op.used_rows()].item().toLong())
                                     : arena[id];
}

template <typename Op>
void StoreActivation(const Op& op, const Arena& arena, TensorId out, const at::Tensor& value) {
  if (CastOf(op)) {
    StoreCast(CastOf(op), value, arena);
  } else {
    UsedRows(op, arena, out).copy_(value);
  }
}

const char* Approximation(pb::Nonlinearity function) { return function == pb::GELU ? "none" : "tanh"; }

constexpr float kClampLimit = 7;
constexpr float kClampedSlope = 1.702F;

// A gated activation is the product of a function of each half.
at::Tensor OfGate(pb::Nonlinearity function, const at::Tensor& gate) {
  if (function == pb::SWIGLU) return at::silu(gate);
  if (function == pb::GEGLU) return at::gelu(gate, Approximation(function));
  return at::silu(gate.clamp_max(kClampLimit) * kClampedSlope) / kClampedSlope;
}

at::Tensor OfUp(pb::Nonlinearity function, const at::Tensor& up) {
  return function == pb::CLAMPED_SWIGLU ? up.clamp(-kClampLimit, kClampLimit) + 1 : up;
}

at::Tensor ThroughGate(pb::Nonlinearity function, const at::Tensor& gradient, const at::Tensor& gate) {
  if (function == pb::SWIGLU) return at::silu_backward(gradient, gate);
  if (function == pb::GEGLU) return at::gelu_backward(gradient, gate, Approximation(function));
  return at::silu_backward(gradient, gate * kClampedSlope).masked_fill_(gate > kClampLimit, 0);
}

at::Tensor ThroughUp(pb::Nonlinearity function, const at::Tensor& gradient, const at::Tensor& up) {
  return function == pb::CLAMPED_SWIGLU ? gradient.masked_fill(up.abs() > kClampLimit, 0) : gradient;
}

}  // namespace

at::Tensor DropoutScales(const pb::Dropout& dropout, const at::Tensor& global_positions, int64_t cols,
                         int64_t first_group) {
  const at::Tensor host_ids = global_positions.cpu().contiguous();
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
  return scales.to(global_positions.device());
}

void Run(const pb::Add& op, const Arena& arena) { arena.Store(op.out(), DropAndAdd(op, arena)); }

void Run(const pb::Multiply& op, const Arena& arena) {
  const at::Tensor y = arena.Float(op.y());
  arena.Store(op.out(), arena.Float(op.x()) * (op.sigmoid() ? y.sigmoid() : y));
}

void Run(const pb::MultiplyBackward& op, const Arena& arena) {
  const at::Tensor y = arena.Float(op.y());
  const at::Tensor factor = op.sigmoid() ? y.sigmoid() : y;
  const at::Tensor d_out = arena.Float(op.d_out());
  const at::Tensor d_factor = (d_out * arena.Float(op.x())).sum_to_size(y.sizes());
  arena.Store(op.d_y(), op.sigmoid() ? d_factor * factor * (1 - factor) : d_factor);
  arena.Store(op.d_x(), d_out * factor);
}

at::Tensor Activate(pb::Nonlinearity function, const at::Tensor& x) {
  if (!IsGated(function)) return at::gelu(x, Approximation(function));
  const auto halves = x.chunk(2, 1);
  return OfGate(function, halves[0]).mul_(OfUp(function, halves[1]));
}

at::Tensor ThroughActivation(pb::Nonlinearity function, const at::Tensor& x, const at::Tensor& d_out) {
  if (!IsGated(function)) return at::gelu_backward(d_out, x, Approximation(function));
  const auto halves = x.chunk(2, 1);
  const at::Tensor d_gate = ThroughGate(function, d_out * OfUp(function, halves[1]), halves[0]);
  const at::Tensor d_up = ThroughUp(function, OfGate(function, halves[0]).mul_(d_out), halves[1]);
  return at::cat({d_gate, d_up}, 1);
}

void Run(const pb::Activation& op, const Arena& arena) {
  const at::Tensor out = Activate(op.function(), UsedRows(op, arena, op.x()).to(at::kFloat));
  if (op.row_weights() != kNoTensor) out.mul_(UsedRows(op, arena, op.row_weights()));
  StoreActivation(op, arena, op.out(), out);
}

void Run(const pb::ActivationBackward& op, const Arena& arena) {
  const at::Tensor x = UsedRows(op, arena, op.x()).to(at::kFloat);
  at::Tensor d_out = UsedRows(op, arena, op.d_out()).to(at::kFloat);
  if (op.row_weights() != kNoTensor) {
    UsedRows(op, arena, op.d_row_weights())
        .copy_(Activate(op.function(), x).mul_(d_out).sum(1, /*keepdim=*/true));
    d_out = d_out * UsedRows(op, arena, op.row_weights());
  }
  StoreActivation(op, arena, op.d_x(), ThroughActivation(op.function(), x, d_out));
}

}  // namespace mplan::reference
