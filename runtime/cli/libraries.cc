#include "runtime/cli/libraries.h"

#include <fmt/core.h>
#include <torch/headeronly/version.h>

#ifdef MPLAN_GLOO
#include <gloo/config.h>
#endif

#ifdef MPLAN_CUDA_ARCHITECTURES
#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <cudnn_frontend_version.h>
#include <nccl.h>

#include "runtime/kernels/cuda/cudnn_parts.h"
#endif

namespace mplan {
namespace {

[[maybe_unused]] std::string Dotted(size_t version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

#ifdef MPLAN_CUDA_ARCHITECTURES
std::string CudaRelease(int version) { return fmt::format("{}.{}", version / 1000, version / 10 % 100); }

std::vector<Library> NvidiaLibraries() {
  int driver = 0;
  int nccl = 0;
  gpu::LoadCudnnParts();
  cudaDriverGetVersion(&driver);
  ncclGetVersion(&nccl);
  return {{"CUDA", CudaRelease(CUDART_VERSION) + ", for architectures " MPLAN_CUDA_ARCHITECTURES},
          {"NVIDIA driver", driver == 0 ? "not found" : "for CUDA up to " + CudaRelease(driver)},
          {"cuBLASLt", Dotted(cublasLtGetVersion())},
          {"cuDNN", Dotted(cudnnGetVersion())},
          {"cuDNN frontend", Dotted(CUDNN_FRONTEND_VERSION)},
          {"NCCL", Dotted(nccl)}};
}
#else
std::vector<Library> NvidiaLibraries() { return {{"CUDA", "not built in"}}; }
#endif

}  // namespace

std::vector<Library> RuntimeLibraries() {
  std::vector<Library> libraries = NvidiaLibraries();
  libraries.push_back({"LibTorch", TORCH_VERSION});
#ifdef MPLAN_GLOO
  libraries.push_back({"Gloo", Dotted(GLOO_VERSION)});
#else
  libraries.push_back({"Gloo", "not built in"});
#endif
  return libraries;
}

}  // namespace mplan
