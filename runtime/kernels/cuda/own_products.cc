#include "runtime/kernels/cuda/own_products.h"

#include <algorithm>

#include "runtime/kernels/cuda/dense.h"
#include "runtime/kernels/cuda/grouped.h"

namespace mplan::gpu {
namespace {

// The kernels' coordinates are 32-bit, and run up to a tile past a matrix's edge.
constexpr int64_t kLongestSide = 1 << 30;
constexpr double kLeastBusyShare = 0.85;

bool IsHalf(pb::DType type) { return type == pb::BF16 || type == pb::F16; }

// `sums` is the product before any activation.
template <typename Args>
OwnProduct Offer([[maybe_unused]] const Args& args, [[maybe_unused]] const View& sums) {
  if constexpr (kBuiltForHopper) {
    if (BestGroupedKernels() == GroupedKernels::kHopper) {
      return {.launch = [args](cudaStream_t stream) { Launch(args, stream); },
              .fills_gpu = BusyShare(sums.rows, sums.cols) >= kLeastBusyShare};
    }
  }
  return {};
}

}  // namespace

bool OwnProducts::Takes(pb::DType type, std::initializer_list<TensorId> operands) const {
  return std::ranges::all_of(operands, [&](TensorId id) {
    const View view = binding_[id];
    return view.dtype == type && view.stride == view.cols && view.cols % 8 == 0 && IsAligned(view.data) &&
           view.elements() > 0 && std::max(view.rows, view.cols) <= kLongestSide;
  });
}

OwnProduct OwnProducts::For(const pb::Gemm& op) const {
  const View a = binding_[op.a()];
  const View b = binding_[op.b()];
  const View out = binding_[op.out()];
  if (op.bias() != kNoTensor || op.addend() != kNoTensor || !IsHalf(a.dtype) ||
      !Takes(a.dtype, {op.a(), op.b()}))
    return {};
  const auto [rows, depth] = op.transpose_a() ? std::pair(a.cols, a.rows) : std::pair(a.rows, a.cols);
  const auto [b_depth, cols] = op.transpose_b() ? std::pair(b.cols, b.rows) : std::pair(b.rows, b.cols);
  if (depth != b_depth || rows != out.rows || cols != out.cols) return {};
  if (!op.transpose_a() && !binding_.accumulate && Takes(a.dtype, {op.out()})) {
    return Offer(
        LinearArgs{
            .x = ToMatrix(a), .matrix = ToMatrix(b), .out = ToMatrix(out), .transposed = op.transpose_b()},
        out);
  }
  if (!op.transpose_a() || op.transpose_b() || !Takes(pb::F32, {op.out()})) return {};
  return Offer(WeightGradientArgs{.d_out = ToMatrix(a),
                                  .x = ToMatrix(b),
                                  .d_matrix = ToMatrix(out),
                                  .accumulate = binding_.accumulate},
               out);
}

OwnProduct OwnProducts::For(const pb::SwigluGemm& op) const {
  const pb::DType type = binding_[op.x()].dtype;
  if (!IsHalf(type) || !Takes(type, {op.x(), op.matrix(), op.projected(), op.out()})) return {};
  return Offer(SwigluGemmArgs{.x = Rows(op.x()),
                              .matrix = Rows(op.matrix()),
                              .projected = Rows(op.projected()),
                              .out = Rows(op.out())},
               binding_[op.projected()]);
}

OwnProduct OwnProducts::For(const pb::SwigluGemmBackward& op) const {
  const pb::DType type = binding_[op.d_y()].dtype;
  if (!IsHalf(type) || !Takes(type, {op.d_y(), op.matrix(), op.projected(), op.d_out(), op.d_projected()}))
    return {};
  return Offer(SwigluGemmBackwardArgs{.d_y = Rows(op.d_y()),
                                      .matrix = Rows(op.matrix()),
                                      .projected = Rows(op.projected()),
                                      .d_projected = Rows(op.d_projected())},
               binding_[op.d_out()]);
}

}  // namespace mplan::gpu
