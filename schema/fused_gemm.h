// The plain ops that a fused GEMM and activation stands for.
#pragma once

#include <optional>

#include "schema/tensor.h"

namespace mplan {

pb::Gemm GemmOf(const pb::SwigluGemm& op);
pb::Gemm GemmOf(const pb::SwigluGemmBackward& op);
pb::GroupedGemm GemmOf(const pb::GroupedSwigluGemm& op);
pb::GroupedGemm GemmOf(const pb::GroupedSwigluGemmBackward& op);

// Each follows its op's GEMM.
pb::Activation ActivationOf(const pb::SwigluGemm& op);
pb::ActivationBackward ActivationOf(const pb::SwigluGemmBackward& op);
pb::Activation ActivationOf(const pb::GroupedSwigluGemm& op);
pb::ActivationBackward ActivationOf(const pb::GroupedSwigluGemmBackward& op);

struct FusedParts {
  pb::Op gemm;
  pb::Op activation;
};

// Nothing unless the op is a fused one.
std::optional<FusedParts> PartsOf(const pb::Op& op);

}  // namespace mplan
