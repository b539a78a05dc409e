#include "schema/products.h"

namespace mplan {

pb::Gemm ProductOf(const pb::SwigluGemm& op) {
  pb::Gemm product;
  product.set_a(op.x());
  product.set_b(op.matrix());
  product.set_out(op.projected());
  product.set_workspace(op.workspace());
  product.set_transpose_b(true);
  return product;
}

pb::Gemm ProductOf(const pb::SwigluGemmBackward& op) {
  pb::Gemm product;
  product.set_a(op.d_y());
  product.set_b(op.matrix());
  product.set_out(op.d_out());
  product.set_workspace(op.workspace());
  return product;
}

pb::Activation ActivationOf(const pb::SwigluGemm& op) {
  pb::Activation activation;
  activation.set_x(op.projected());
  activation.set_out(op.out());
  activation.set_function(pb::SWIGLU);
  return activation;
}

pb::ActivationBackward ActivationOf(const pb::SwigluGemmBackward& op) {
  pb::ActivationBackward activation;
  activation.set_x(op.projected());
  activation.set_d_out(op.d_out());
  activation.set_d_x(op.d_projected());
  activation.set_function(pb::SWIGLU);
  return activation;
}

std::optional<FusedParts> PartsOf(const pb::Op& op) {
  if (!op.has_swiglu_gemm() && !op.has_swiglu_gemm_backward()) return std::nullopt;
  FusedParts parts;
  *parts.product.mutable_gemm() = ProductOf(op);
  if (op.has_swiglu_gemm()) {
    *parts.activation.mutable_activation() = ActivationOf(op.swiglu_gemm());
  } else {
    *parts.activation.mutable_activation_backward() = ActivationOf(op.swiglu_gemm_backward());
  }
  return parts;
}

pb::Gemm ProductOf(const pb::Op& op) {
  if (op.has_swiglu_gemm()) return ProductOf(op.swiglu_gemm());
  return op.has_swiglu_gemm_backward() ? ProductOf(op.swiglu_gemm_backward()) : op.gemm();
}

}  // namespace mplan
