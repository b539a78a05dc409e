#include "schema/fused_gemm.h"

#include <type_traits>

#include "schema/visit.h"

namespace mplan {
namespace {

template <typename Details>
pb::Op AsOp(const Details& details) {
  pb::Op op;
#define MPLAN_SET(Type, field) \
  if constexpr (std::is_same_v<Details, pb::Type>) *op.mutable_##field() = details;
  MPLAN_FOR_EACH_OP(MPLAN_SET)
#undef MPLAN_SET
  return op;
}

pb::GroupedGemm GroupedGemmOf(const auto& op, TensorId x, TensorId out) {
  pb::GroupedGemm gemm;
  gemm.set_x(x);
  gemm.set_tokens(op.tokens());
  gemm.set_offsets(op.offsets());
  gemm.set_matrices(op.matrices());
  gemm.set_out(out);
  return gemm;
}

pb::Activation Forward(const auto& op) {
  pb::Activation activation;
  activation.set_x(op.projected());
  activation.set_out(op.out());
  activation.set_function(pb::SWIGLU);
  return activation;
}

pb::ActivationBackward Backward(const auto& op) {
  pb::ActivationBackward activation;
  activation.set_x(op.projected());
  activation.set_d_out(op.d_out());
  activation.set_d_x(op.d_projected());
  activation.set_function(pb::SWIGLU);
  return activation;
}

auto OfGroups(const auto& op, auto activation) {
  activation.set_used_rows(op.used_rows());
  activation.set_row_weights(op.row_weights());
  return activation;
}

}  // namespace

pb::Gemm GemmOf(const pb::SwigluGemm& op) {
  pb::Gemm gemm;
  gemm.set_a(op.x());
  gemm.set_b(op.matrix());
  gemm.set_out(op.projected());
  gemm.set_workspace(op.workspace());
  gemm.set_transpose_b(true);
  gemm.set_a_scale(op.x_scale());
  gemm.set_b_scale(op.matrix_scale());
  gemm.set_fast_accumulation(op.x_scale() != kNoTensor);
  return gemm;
}

pb::Gemm GemmOf(const pb::SwigluGemmBackward& op) {
  pb::Gemm gemm;
  gemm.set_a(op.d_y());
  gemm.set_b(op.matrix());
  gemm.set_out(op.d_out());
  gemm.set_workspace(op.workspace());
  return gemm;
}

pb::GroupedGemm GemmOf(const pb::GroupedSwigluGemm& op) { return GroupedGemmOf(op, op.x(), op.projected()); }

pb::GroupedGemm GemmOf(const pb::GroupedSwigluGemmBackward& op) {
  pb::GroupedGemm gemm = GroupedGemmOf(op, op.d_y(), op.d_out());
  gemm.set_backward(true);
  return gemm;
}

pb::Activation ActivationOf(const pb::SwigluGemm& op) {
  pb::Activation activation = Forward(op);
  activation.set_scale(op.scale());
  activation.set_amax(op.amax());
  activation.set_transposed(op.transposed());
  return activation;
}

pb::ActivationBackward ActivationOf(const pb::SwigluGemmBackward& op) { return Backward(op); }
pb::Activation ActivationOf(const pb::GroupedSwigluGemm& op) { return OfGroups(op, Forward(op)); }

pb::ActivationBackward ActivationOf(const pb::GroupedSwigluGemmBackward& op) {
  pb::ActivationBackward activation = OfGroups(op, Backward(op));
  activation.set_d_row_weights(op.d_row_weights());
  return activation;
}

std::optional<FusedParts> PartsOf(const pb::Op& op) {
  return VisitOp(op, [](const auto& details) -> std::optional<FusedParts> {
    if constexpr (requires { ActivationOf(details); }) {
      return FusedParts{.gemm = AsOp(GemmOf(details)), .activation = AsOp(ActivationOf(details))};
    }
    return std::nullopt;
  });
}

}  // namespace mplan
