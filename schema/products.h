// The ops that hold a dense product, and the plain ops that the fused ones stand for.
#pragma once

#include <optional>

#include "schema/tensor.h"

namespace mplan {

pb::Gemm ProductOf(const pb::SwigluGemm& op);
pb::Gemm ProductOf(const pb::SwigluGemmBackward& op);

// Each follows its op's product.
pb::Activation ActivationOf(const pb::SwigluGemm& op);
pb::ActivationBackward ActivationOf(const pb::SwigluGemmBackward& op);

struct FusedParts {
  pb::Op product;
  pb::Op activation;
};

// Nothing unless the op is a fused one.
std::optional<FusedParts> PartsOf(const pb::Op& op);

inline bool HasProduct(const pb::Op& op) {
  return op.has_gemm() || op.has_swiglu_gemm() || op.has_swiglu_gemm_backward();
}

// Without operands, unless HasProduct(op).
pb::Gemm ProductOf(const pb::Op& op);

}  // namespace mplan
