#pragma once

#include <map>
#include <string>
#include <string_view>

#include "runtime/kernels/attention/attentions.h"
#include "runtime/kernels/binding.h"
#include "runtime/kernels/cuda/handles.h"
#include "runtime/kernels/cuda/tensor_cores.h"
#include "runtime/kernels/linear/gemm.h"

namespace mplan::gpu {

pb::Target::Architecture CurrentArchitecture();

// Turns computing ops into kernels for the current GPU. It must outlive them.
class Binder {
 public:
  // Binding runs trials on `stream`, and waits for them.
  Binder(int ordinal, cudaStream_t stream, TensorCores tensor_cores = BestTensorCores())
      : ordinal_(ordinal),
        stream_(stream),
        tensor_cores_(tensor_cores),
        gemms_(stream),
        attentions_(stream) {}

  // The reference kernel exactly where the plan has a FallbackReason. Throws if the fast one cannot run.
  Kernel Bind(const pb::Op& op, const Binding& binding);

 private:
  friend class BindContext;

  // A copy on the device of a list in the plan. Equal lists share one.
  const void* Upload(std::string_view bytes);

  int ordinal_;
  cudaStream_t stream_;
  TensorCores tensor_cores_;
  Gemms gemms_;
  Attentions attentions_;
  std::map<std::string, DeviceMemory, std::less<>> uploads_;
};

}  // namespace mplan::gpu
