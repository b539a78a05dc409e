#pragma once

#include "runtime/kernels/binding.h"

namespace mplan::gpu {

// What a Checksum op does.
Kernel BindChecksum(View x, uint64_t* out);

}  // namespace mplan::gpu
