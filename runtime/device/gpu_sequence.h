#pragma once

#include <functional>
#include <vector>

#include "runtime/device/device.h"
#include "runtime/kernels/cuda/handles.h"

namespace mplan::gpu {

// A GPU's streams. None of them waits for the default stream.
class Streams {
 public:
  // Stream 0 is the main one. The others carry collectives, which peers wait for, so their blocks
  // go ahead of its blocks.
  cudaStream_t operator[](int index);

 private:
  std::vector<Owned<cudaStream_t, cudaStreamDestroy>> streams_;
};

// Device::Sequence. The work owns the kernels and the graph, so a caller can destroy a graph
// before the communicators in it.
std::function<void()> MakeSequence(std::vector<StreamedKernel> kernels, bool as_graph, Streams& streams);

std::unique_ptr<SideStream> MakeSideStream(cudaStream_t main);

}  // namespace mplan::gpu
