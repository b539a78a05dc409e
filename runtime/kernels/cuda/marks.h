// The kernels that the device runs for itself, outside any op.
#pragma once

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/stamp.h"

namespace mplan::gpu {

// Whether this build holds code that the current GPU can run.
bool HasKernelsForGpu();

// `word` is in pinned host memory.
struct PostArgs {
  uint64_t* word;
  uint64_t value;
};
void Launch(const PostArgs& args, cudaStream_t stream);

// Holds the stream for about as long as a kernel on another one takes to start.
void Pause(cudaStream_t stream);

struct StampArgs {
  StampLog log;
  uint64_t label;
};
void Launch(const StampArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
