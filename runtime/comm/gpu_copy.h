#pragma once

#include <cstdint>

#include "runtime/kernels/binding.h"

namespace mplan {

// Repeats the `period` bytes at `from` over the `bytes` at `to`.
struct Fill {
  std::byte* to = nullptr;
  int64_t bytes = 0;
  const std::byte* from = nullptr;
  int64_t period = 0;
};

// These enqueue work that a CUDA graph may hold.
void CopyOnGpu(void* to, const void* from, int64_t bytes, Stream stream);
void FillAndHoldSms(const Fill& fill, double seconds, int sms, Stream stream);

}  // namespace mplan
