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
