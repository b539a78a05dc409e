#include <array>
#include <memory>
#include <span>

#include "runtime/kernels/linear/blas.h"
#include "runtime/kernels/linear/gemm.h"

namespace mplan::gpu {
namespace {

// cuBLASLt is column-major, so it sees each matrix transposed and computes out' = b' * a'.
class BatchedMatmul {
 public:
  BatchedMatmul(cublasLtHandle_t handle, const BatchedGemm& gemm)
      : handle_(handle), gemm_(gemm), views_{gemm.b, gemm.a, gemm.addend ? gemm.addend : gemm.out, gemm.out} {
    CheckBlas(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a GEMM");
    for (const auto& [attribute, transposed] : {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, gemm.transpose_b),
                                                std::pair(CUBLASLT_MATMUL_DESC_TRANSB, gemm.transpose_a)}) {
      const cublasOperation_t how = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
      CheckBlas(cublasLtMatmulDescSetAttribute(&operation_, attribute, &how, sizeof how), "describe a GEMM");
    }
    for (size_t i = 0; i < views_.size(); ++i) {
      const View& view = views_.at(i);
      cublasLtMatrixLayoutOpaque_t* const layout = &layouts_.at(i);
      CheckBlas(cublasLtMatrixLayoutInit(layout, BlasType(view.dtype), view.cols, view.rows, view.cols),
                "describe a matrix");
      const auto set = [layout](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
        CheckBlas(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value),
                  "describe a batch");
      };
      set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(gemm.count));
      set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t{view.elements()});
    }
  }

  // The first of cuBLASLt's candidates that runs. That also loads its code, which a step must not have to do.
  cublasLtMatmulAlgo_t Choose(cudaStream_t stream) {
    cublasLtMatmulPreferenceOpaque_t wishes{};
    CheckBlas(cublasLtMatmulPreferenceInit(&wishes), "start a search");
    const auto wish = [&wishes](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      CheckBlas(cublasLtMatmulPreferenceSetAttribute(&wishes, attribute, &value, sizeof value),
                "narrow a search");
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{gemm_.workspace.size()});
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    std::array<cublasLtMatmulHeuristicResult_t, 8> results{};
    int found = 0;
    CheckBlas(
        cublasLtMatmulAlgoGetHeuristic(handle_, &operation_, &layouts_[kA], &layouts_[kB], &layouts_[kC],
                                       &layouts_[kD], &wishes, results.size(), results.data(), &found),
        "list its algorithms");
    for (const cublasLtMatmulHeuristicResult_t& result : std::span(results).first(found)) {
      if (result.state != CUBLAS_STATUS_SUCCESS || Run(result.algo, stream) != CUBLAS_STATUS_SUCCESS)
        continue;
      Check(cudaStreamSynchronize(stream), "try a GEMM");
      return result.algo;
    }
    throw NoKernel("cuBLASLt has no algorithm for a batch of GEMMs of these sizes");
  }

  cublasStatus_t Run(const cublasLtMatmulAlgo_t& algorithm, cudaStream_t stream) {
    return cublasLtMatmul(handle_, &operation_, &gemm_.alpha, views_[kA].data, &layouts_[kA], views_[kB].data,
                          &layouts_[kB], &gemm_.beta, views_[kC].data, &layouts_[kC], views_[kD].data,
                          &layouts_[kD], &algorithm, gemm_.workspace.data(), gemm_.workspace.size(), stream);
  }

 private:
  static constexpr int kA = 0, kB = 1, kC = 2, kD = 3;

  cublasLtHandle_t handle_;
  BatchedGemm gemm_;
  std::array<View, 4> views_;
  cublasLtMatmulDescOpaque_t operation_{};
  std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts_{};
};

}  // namespace

Kernel Gemms::Bind(const BatchedGemm& gemm) {
  const auto matmul = std::make_shared<BatchedMatmul>(handle_.get(), gemm);
  const auto [entry, is_new] = chosen_for_batches_.try_emplace(
      {gemm.count, gemm.a.dtype, gemm.a.rows, gemm.a.cols, gemm.b.rows, gemm.b.cols, gemm.transpose_a ? 1 : 0,
       gemm.transpose_b ? 1 : 0, gemm.addend ? 1 : 0, std::ssize(gemm.workspace)});
  if (is_new) entry->second = matmul->Choose(trial_stream_);
  return {.launch = [matmul, algorithm = entry->second](Stream stream) {
    CheckBlas(matmul->Run(algorithm, ToCuda(stream)), "multiply matrices");
  }};
}

}  // namespace mplan::gpu
