// On the CPU, kernels run one at a time in the plan's order, which hides a missing wait between streams.
// These run them in other orders that the waits allow.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/device/device.h"

namespace mplan {

// Each call ranks the streams at random, and always runs the next kernel of the first stream that is not
// waiting. So the last stream lags as far as it may, and any kernel that should await one of its own
// overtakes it.
//
// The orders follow from the seed and the kernels' names. Ranks that share a program therefore make their
// collectives, which block, in the same order. Those between programs must all be in one stream.
std::function<void()> ShuffledSequence(std::vector<StreamedKernel> kernels, uint64_t seed);

// Mostly it runs nothing until it is awaited, and at times it catches up.
std::unique_ptr<SideStream> LaggingStream(uint64_t seed);

// A CPU whose sequences and side streams are those.
std::unique_ptr<Device> OpenShufflingCpu(uint64_t seed);

// Makes a reference kernel write to its workspace, as the GPU's does, so that a race for those bytes shows.
void SpoilWorkspace(const pb::Op& op, const Binding& binding, Kernel& kernel);

}  // namespace mplan
