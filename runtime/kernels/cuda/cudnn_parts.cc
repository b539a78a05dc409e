#include "runtime/kernels/cuda/cudnn_parts.h"

#include <cudnn_version.h>
#include <dlfcn.h>
#include <fmt/core.h>

#include <filesystem>

namespace mplan::gpu {

void LoadCudnnParts() {
  Dl_info cudnn{};
  if (dladdr(dlsym(RTLD_DEFAULT, "cudnnGetVersion"), &cudnn) == 0) return;
  const std::filesystem::path folder = std::filesystem::path(cudnn.dli_fname).parent_path();
  // The others need the first. One that fails to load is left for cuDNN to report, if it is needed.
  for (const char* part : {"graph", "ops", "heuristic", "engines_precompiled", "engines_runtime_compiled"})
    dlopen((folder / fmt::format("libcudnn_{}.so.{}", part, CUDNN_MAJOR)).c_str(), RTLD_LAZY);
}

}  // namespace mplan::gpu
