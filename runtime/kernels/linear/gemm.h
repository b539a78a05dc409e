#pragma once

#include <cublasLt.h>

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "runtime/kernels/binding.h"
#include "runtime/kernels/cuda/handles.h"
#include "runtime/kernels/linear/custom_gemms.h"
#include "runtime/kernels/linear/tuning_cache.h"

namespace mplan::gpu {

// Whether the current GPU has FP8 arithmetic.
bool HasFp8();

// One of cuBLASLt's, or else our own kernel.
using Algorithm = std::optional<cublasLtMatmulAlgo_t>;

// out = alpha * a * b + beta * addend, for each of `count` contiguous matrices that follow each other. All
// start at multiples of kBufferAlignment.
struct BatchedGemm {
  int64_t count = 0;
  View a;  // Each is the first of its matrices.
  View b;
  View addend;
  View out;
  bool transpose_a = false;
  bool transpose_b = false;
  float alpha = 1;
  float beta = 0;
  std::span<std::byte> workspace;
};

// Binds dense GEMMs to cuBLASLt or to our own kernel. It chooses an algorithm once for each shape,
// and overwrites the operands of the first op of that shape to try the candidates.
class Gemms {
 public:
  explicit Gemms(cudaStream_t trial_stream);

  // `rest` follows cuBLASLt's GEMM, and `custom` does the work of both. Throws NoKernel if there is
  // no algorithm.
  Kernel Bind(const pb::Gemm& op, const Binding& binding, const CustomGemm& custom = {},
              const Kernel& rest = {});
  // Takes cuBLASLt's first choice.
  Kernel Bind(const BatchedGemm& gemm);

 private:
  cudaStream_t trial_stream_;
  TuningCache cache_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  std::map<std::vector<int64_t>, Algorithm> chosen_;
  std::map<std::vector<int64_t>, cublasLtMatmulAlgo_t> chosen_for_batches_;
};

}  // namespace mplan::gpu
