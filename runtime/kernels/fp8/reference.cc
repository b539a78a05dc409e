#include "runtime/kernels/fp8/reference.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <span>

#include "schema/fp8_blocks.h"
#include "schema/fp8_scale.h"

namespace mplan::reference {
namespace {

constexpr float kLargestE5m2 = 57344;

// Rounded elements, still in fp32, and any scales of their blocks.
struct Scaled {
  at::Tensor elements;
  at::Tensor scales;
};

// A scale for each element of `like`.
at::Tensor Spread(const at::Tensor& scales, const at::Tensor& like, Sides block) {
  if (scales.numel() == 1) return scales;
  return scales.repeat_interleave(block.rows, 0)
      .repeat_interleave(block.cols, 1)
      .narrow(0, 0, like.size(0))
      .narrow(1, 0, like.size(1));
}

Scaled InBlocks(const at::Tensor& x, Sides block) {
  const auto missing = [&x](int64_t dim, int64_t side) { return (side - x.size(dim) % side) % side; };
  const at::Tensor padded = at::constant_pad_nd(x, {0, missing(1, block.cols), 0, missing(0, block.rows)});
  const at::Tensor amax =
      padded.abs()
          .reshape({padded.size(0) / block.rows, block.rows, padded.size(1) / block.cols, block.cols})
          .amax({1, 3});
  const auto [fraction, exponent] = (amax / kLargestE4m3).clamp_min(0x1p-60).frexp();
  const at::Tensor powers = (exponent - (fraction == 0.5).to(at::kInt)).to(at::kDouble).exp2().to(at::kFloat);
  const at::Tensor scales = powers.where(amax.isfinite(), amax);
  return {(x / Spread(scales, x, block)).to(at::kFloat8_e4m3fn).to(at::kFloat), scales};
}

// Stores some rows' transpose from a column on, which starts a block.
void StoreColumns(const Cast& cast, const Scaled& rows, int64_t block, int64_t length, const Arena& arena) {
  const at::Tensor values = cast.IsBlockwise() ? WidenRows(rows.elements, rows.scales) : rows.elements;
  Scaled turned = {at::constant_pad_nd(values, {0, 0, 0, length - values.size(0)})};
  if (cast.IsBlockwise()) {
    turned = InBlocks(turned.elements, {kFp8Block, 1});
    arena[cast.transposed_scales].narrow(0, block, turned.scales.size(0)).copy_(turned.scales);
  }
  arena[cast.transposed].narrow(1, block * kFp8Block, length).copy_(turned.elements.t());
}

void StoreTransposed(const Cast& cast, const Scaled& x, const Arena& arena) {
  if (cast.matrices > 0) {
    const auto turn = [&cast](const at::Tensor& stack) {
      return stack.unflatten(0, {cast.matrices, -1}).transpose(1, 2);
    };
    arena.Store(cast.transposed, turn(x.elements));
    if (cast.IsBlockwise()) arena.Store(cast.transposed_scales, turn(x.scales));
    return;
  }
  if (cast.offsets == kNoTensor) return StoreColumns(cast, x, 0, x.elements.size(0), arena);
  const std::vector<int64_t> starts = OnHost(arena[cast.offsets]);
  for (int64_t group = 0; group + 1 < std::ssize(starts); ++group) {
    const auto own = [&](const at::Tensor& all) {
      return all.defined() ? all.slice(0, starts[group], starts[group + 1]) : all;
    };
    const int64_t blocks = std::max<int64_t>(Fp8Blocks(starts[group + 1] - starts[group]), 1);
    StoreColumns(cast, {own(x.elements), own(x.scales)}, FirstBlockOf(group, starts[group]),
                 blocks * kFp8Block, arena);
  }
}

Scaled WithDelayedScale(const Cast& cast, const at::Tensor& x, const Arena& arena) {
  if (cast.amax != kNoTensor && x.numel() > 0) arena.Store(cast.amax, x.abs().fmax(arena[cast.amax]).max());
  const bool is_e5m2 = arena[cast.out != kNoTensor ? cast.out : cast.transposed].dtype() == at::kFloat8_e5m2;
  const float largest = is_e5m2 ? kLargestE5m2 : kLargestE4m3;
  return {(x / arena[cast.scale]).clamp_(-largest, largest)};
}

Scaled InSquares(const at::Tensor& stack, int64_t matrices) {
  std::vector<at::Tensor> elements;
  std::vector<at::Tensor> scales;
  for (const at::Tensor& matrix : stack.chunk(matrices)) {
    const Scaled cast = InBlocks(matrix, {kFp8Block, kFp8Block});
    elements.push_back(cast.elements);
    scales.push_back(cast.scales);
  }
  return {at::cat(elements), at::cat(scales)};
}

at::Tensor UsedRows(const Cast& cast, const at::Tensor& rows, const Arena& arena) {
  return cast.offsets != kNoTensor ? rows.narrow(0, 0, OnHost(arena[cast.offsets]).back()) : rows;
}

}  // namespace

std::vector<int64_t> OnHost(const at::Tensor& integers) {
  const at::Tensor values = integers.to(at::kLong).cpu().contiguous();
  return {values.data_ptr<int64_t>(), values.data_ptr<int64_t>() + values.numel()};
}

at::Tensor WidenRows(const at::Tensor& elements, const at::Tensor& scales) {
  return elements.to(at::kFloat) * Spread(scales, elements, {1, kFp8Block});
}

at::Tensor WidenSquares(const at::Tensor& elements, const at::Tensor& scales) {
  return elements.to(at::kFloat) * Spread(scales, elements, {kFp8Block, kFp8Block});
}

at::Tensor WidenTranspose(const at::Tensor& elements, const at::Tensor& scales) {
  return WidenRows(elements, scales.t());
}

void StoreCast(const Cast& cast, const at::Tensor& value, const Arena& arena) {
  const at::Tensor x = UsedRows(cast, value, arena).to(at::kBFloat16).to(at::kFloat);
  const auto in_blocks = [&] {
    return cast.matrices > 0 ? InSquares(x, cast.matrices) : InBlocks(x, {1, kFp8Block});
  };
  const Scaled scaled = cast.IsBlockwise() ? in_blocks() : WithDelayedScale(cast, x, arena);
  if (cast.out != kNoTensor) UsedRows(cast, arena[cast.out], arena).copy_(scaled.elements);
  if (cast.out_scales != kNoTensor) UsedRows(cast, arena[cast.out_scales], arena).copy_(scaled.scales);
  if (cast.transposed != kNoTensor) StoreTransposed(cast, scaled, arena);
}

void Run(const pb::Quantize& op, const Arena& arena) { StoreCast(CastOf(op), arena[op.x()], arena); }

void Run(const pb::Transpose& op, const Arena& arena) {
  const Cast cast = CastOf(op);
  const auto rows_of = [&](TensorId id) {
    if (id == kNoTensor) return at::Tensor();
    if (op.tokens() == kNoTensor) return arena.Float(id);
    return arena.Float(id).index_select(0, UsedRows(cast, arena.Indices(op.tokens()), arena));
  };
  StoreTransposed(cast, {rows_of(op.x()), rows_of(op.x_scales())}, arena);
}

void Run(const pb::UpdateScales& op, const Arena& arena) {
  const at::Tensor host = at::empty(arena[op.scales()].sizes(), at::kFloat).copy_(arena[op.scales()]);
  for (Fp8Scale& scale : std::span(static_cast<Fp8Scale*>(host.data_ptr()), host.size(0))) UpdateScale(scale);
  arena.Store(op.scales(), host);
}

}  // namespace mplan::reference
