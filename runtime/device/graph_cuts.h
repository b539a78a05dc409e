// Where a run of kernels becomes several CUDA graphs. The driver gives each branch of a graph a hardware
// queue of its own, so one with many would also take those of the side streams (gpu_sequence.h).
#pragma once

#include <vector>

#include "runtime/device/device.h"

namespace mplan {

inline constexpr int kSideKernelsOfAGraph = 8;

// Streams join after each piece, so a cut comes only where all later kernels await all earlier ones. A piece
// then has kSideKernelsOfAGraph kernels on side streams, or more if no such place comes sooner.
std::vector<std::vector<StreamedKernel>> CutIntoGraphs(std::vector<StreamedKernel> kernels);

}  // namespace mplan
