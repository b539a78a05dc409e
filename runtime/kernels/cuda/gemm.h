#pragma once

#include <cublasLt.h>

#include <map>
#include <vector>

#include "runtime/kernels/binding.h"
#include "runtime/kernels/cuda/handles.h"
#include "runtime/kernels/cuda/tuning_cache.h"

namespace mplan::gpu {

// Binds Gemm ops to cuBLASLt. It chooses an algorithm once for each shape, and overwrites the
// operands of the first op of that shape to try the candidates.
class Gemms {
 public:
  explicit Gemms(cudaStream_t trial_stream);

  // Throws NoFastKernel if cuBLASLt has no algorithm.
  Kernel Bind(const pb::Gemm& op, const Binding& binding);

 private:
  cudaStream_t trial_stream_;
  TuningCache cache_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<std::vector<int64_t>, cublasLtMatmulAlgo_t> chosen_;
};

}  // namespace mplan::gpu
