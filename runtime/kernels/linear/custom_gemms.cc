#include "runtime/kernels/linear/custom_gemms.h"

#include <algorithm>
#include <array>

#include "runtime/kernels/cuda/tensor_cores.h"
#include "runtime/kernels/fp8/bind.h"
#include "runtime/kernels/linear/kernels.h"

namespace mplan::gpu {
namespace {

// The kernels' coordinates count bytes in 32 bits, and run up to a tile past a matrix's edge.
constexpr int64_t kLongestSide = 1 << 29;
constexpr double kLeastBusyShare = 0.85;

bool IsHalf(pb::DType type) { return type == pb::BF16 || type == pb::F16; }

// `sums` is the GEMM before any activation.
template <typename Args>
CustomGemm Offer([[maybe_unused]] const Args& args, [[maybe_unused]] const View& sums) {
  if constexpr (kBuiltForHopper) {
    if (BestTensorCores() == TensorCores::kHopper) {
      return {.launch = [args](cudaStream_t stream) { Launch(args, stream); },
              .fills_gpu = BusyShare(sums.rows, sums.cols) >= kLeastBusyShare};
    }
  }
  return {};
}

bool Takes(const Binding& binding, pb::DType type, std::initializer_list<TensorId> operands) {
  return std::ranges::all_of(operands, [&](TensorId id) {
    const View view = binding[id];
    return view.dtype == type && view.stride == view.cols && view.cols % 8 == 0 && IsAligned(view.data) &&
           view.elements() > 0 && std::max(view.rows, view.cols) <= kLongestSide;
  });
}

CustomGemm OfferInFp8(const pb::SwigluGemm& op, const Binding& binding) {
  const Fp8Matrix x = Fp8Input(binding, op.x(), op.x_scale());
  if (!Takes(binding, pb::E4M3, {op.x(), op.matrix()}) || !Takes(binding, pb::BF16, {op.projected()}) ||
      x.rows % kFp8Multiple != 0)
    return {};
  return Offer(SwigluCastGemmArgs{.x = x,
                                  .matrix = Fp8Input(binding, op.matrix(), op.matrix_scale()),
                                  .projected = ToMatrix(binding[op.projected()]),
                                  .result = CastOutput(binding, CastOf(op))},
               binding[op.projected()]);
}

}  // namespace

CustomGemm CustomGemmFor(const pb::Gemm& op, const Binding& binding) {
  const View a = binding[op.a()];
  const View b = binding[op.b()];
  const View out = binding[op.out()];
  if (op.scaling() == pb::COLUMN_BLOCKS) {
    return Offer(Fp8WeightGradientArgs{.d_out = Fp8Input(binding, op.a(), op.a_scale()),
                                       .x = Fp8Input(binding, op.b(), op.b_scale()),
                                       .total = ToMatrix(out),
                                       .blockwise = true,
                                       .accumulate = binding.accumulate},
                 out);
  }
  const View addend = binding.accumulate ? out : binding[op.addend()];
  const bool alike = std::ranges::all_of(std::array{a, b, addend, out}, [&out](const View& view) {
    return !view || (view.dtype == out.dtype && view.stride == view.cols);
  });
  if (!alike || a.cols != 1 || op.transpose_a() || op.transpose_b() || op.bias() != kNoTensor) return {};
  const OuterProductArgs args{
      .column = ToMatrix(a), .row = ToMatrix(b), .addend = ToMatrix(addend), .out = ToMatrix(out)};
  return {.launch = [args](cudaStream_t stream) { Launch(args, stream); }, .fills_gpu = true};
}

CustomGemm CustomGemmFor(const pb::SwigluGemm& op, const Binding& binding) {
  if (CastOf(op)) return OfferInFp8(op, binding);
  const pb::DType type = binding[op.x()].dtype;
  if (!IsHalf(type) || !Takes(binding, type, {op.x(), op.matrix(), op.projected(), op.out()})) return {};
  return Offer(SwigluGemmArgs{.x = ToMatrix(binding[op.x()]),
                              .matrix = ToMatrix(binding[op.matrix()]),
                              .projected = ToMatrix(binding[op.projected()]),
                              .out = ToMatrix(binding[op.out()])},
               binding[op.projected()]);
}

CustomGemm CustomGemmFor(const pb::SwigluGemmBackward& op, const Binding& binding) {
  const pb::DType type = binding[op.d_y()].dtype;
  if (!IsHalf(type) ||
      !Takes(binding, type, {op.d_y(), op.matrix(), op.projected(), op.d_out(), op.d_projected()}))
    return {};
  return Offer(SwigluGemmBackwardArgs{.d_y = ToMatrix(binding[op.d_y()]),
                                      .matrix = ToMatrix(binding[op.matrix()]),
                                      .projected = ToMatrix(binding[op.projected()]),
                                      .d_projected = ToMatrix(binding[op.d_projected()])},
               binding[op.d_out()]);
}

}  // namespace mplan::gpu
