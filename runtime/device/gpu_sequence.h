#pragma once

#include <functional>
#include <set>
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

class GpuSideStream;

// Streams share 32 hardware queues, and each launch of a graph takes the least recently used ones for its
// branches. Arithmetic that gets a side stream's queue waits for all the collectives in it, which shows in
// CUPTI's trace. So the side streams that have work use their queues before each graph.
class SideStreams {
 public:
  std::unique_ptr<SideStream> Make(cudaStream_t main);
  void KeepQueues() const;

 private:
  friend GpuSideStream;
  std::set<GpuSideStream*> alive_;
};

// Device::Sequence. The work owns the kernels and the graphs, so a caller can destroy a graph
// before the communicators in it.
std::function<void()> MakeSequence(std::vector<StreamedKernel> kernels, bool as_graph, Streams& streams,
                                   const SideStreams& sides);

}  // namespace mplan::gpu
