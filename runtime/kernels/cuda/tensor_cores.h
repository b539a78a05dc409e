#pragma once

#include <cstdint>

namespace mplan::gpu {

// Whose matrix instructions a kernel of ours uses. Later GPUs run Ampere's too, and no other runs Hopper's.
enum class TensorCores : uint8_t { kNone, kAmpere, kHopper };

// The fastest that this build holds for the current GPU.
TensorCores BestTensorCores();

}  // namespace mplan::gpu
