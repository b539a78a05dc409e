#pragma once

#include "compiler/config/spec.h"
#include "schema/fp8_scale.h"

namespace mplan {

// Only Hopper has grouped GEMMs in FP8, and only for some widths. Other experts stay in bf16.
inline bool HasFp8Experts(const Spec& spec) {
  return spec.train.precision == Precision::kFp8 && spec.model.moe.experts > 0 &&
         spec.cluster.gpu_arch == GpuArchitecture::kHopper &&
         spec.model.ffn_hidden % (spec.parallel.expert_tensor * kFp8Multiple) == 0;
}

}  // namespace mplan
