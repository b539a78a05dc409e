// What stands in for one of NCCL's kernels in a rehearsal.
#pragma once

#include "runtime/kernels/cuda/matrix.h"

namespace mplan::gpu {

// Takes `sms` whole SMs, repeats the `period` bytes at `from` over `to`, and stays until the time is up.
struct HoldArgs {
  std::byte* to;
  int64_t bytes;
  const std::byte* from;
  int64_t period;
  uint64_t nanoseconds;
  int sms;
};
void Launch(const HoldArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
