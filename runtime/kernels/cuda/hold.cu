#include "runtime/kernels/cuda/driver.cuh"
#include "runtime/kernels/cuda/hold.h"
#include "runtime/kernels/cuda/launch.cuh"

namespace mplan::gpu {
namespace {

template <typename Unit>
__global__ void __launch_bounds__(kMaxThreads) HoldKernel(HoldArgs args) {
  const uint64_t start = Nanoseconds();
  const auto* const from = reinterpret_cast<const Unit*>(args.from);
  auto* const to = reinterpret_cast<Unit*>(args.to);
  const int64_t count = args.bytes / sizeof(Unit);
  const int64_t period = min(count, args.period / static_cast<int64_t>(sizeof(Unit)));
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  // Several loads are under way at once, or so few SMs would be slower than the link.
  constexpr int kLoads = 4;
  for (int64_t first = FlatIndex(); first < period; first += kLoads * step) {
    Unit values[kLoads] = {};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      if (first + load * step < period) values[load] = from[first + load * step];
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int64_t index = first + load * step;
      for (int64_t place = index; index < period && place < count; place += period) to[place] = values[load];
    }
  }
  while (threadIdx.x == 0 && Nanoseconds() - start < args.nanoseconds) __nanosleep(200);
}

// Not through Run: NCCL's kernels take no SM before their turn.
template <typename Unit>
void Hold(const HoldArgs& args, cudaStream_t stream) {
  const int shared_bytes = GpuAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  Check(cudaFuncSetAttribute(HoldKernel<Unit>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserve shared memory");
  HoldKernel<Unit><<<args.sms, kMaxThreads, shared_bytes, stream>>>(args);
  Check(cudaGetLastError(), "launch a kernel");
}

}  // namespace

void Launch(const HoldArgs& args, cudaStream_t stream) {
  const uint64_t offsets = reinterpret_cast<uintptr_t>(args.to) | reinterpret_cast<uintptr_t>(args.from) |
                           args.bytes | args.period;
  offsets % sizeof(uint4) == 0 ? Hold<uint4>(args, stream) : Hold<uint8_t>(args, stream);
}

}  // namespace mplan::gpu
