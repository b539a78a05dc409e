#pragma once

#include <cublasLt.h>

#include <array>
#include <string_view>

#include "runtime/kernels/cuda/bind_context.h"

namespace mplan::gpu {

inline void CheckBlas(cublasStatus_t status, std::string_view action) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error("cuBLASLt failed to {}: {}", action, cublasLtGetStatusString(status));
}

inline cudaDataType_t BlasType(pb::DType dtype) {
  if (IsFp8(dtype)) return dtype == pb::E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  constexpr std::array kTypes = {CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F};
  return kTypes.at(static_cast<size_t>(ToType(dtype)));
}

}  // namespace mplan::gpu
