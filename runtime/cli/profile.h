#pragma once

#include <filesystem>

#include "runtime/exec/profiler.h"

namespace mplan {

// Rank 0's is `wanted` itself, and the others have their number before the extension.
std::filesystem::path TracePath(const std::filesystem::path& wanted, int rank);

// Time by kind and by op, each against the device's roofline.
void PrintProfile(const Rank& rank, const Device& device, const Profiler::Step& step);

// In Chrome's JSON format, which Perfetto opens.
void WriteTrace(const Rank& rank, const Profiler::Step& step, const std::filesystem::path& path);

}  // namespace mplan
