#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "runtime/exec/executor.h"

namespace mplan {

// Writes `step-S.rank-R.safetensors`, with `weights/NAME` for each parameter that the rank
// updates. Tensors have their whole logical shape in fp32, with NaN where other ranks hold them.
// With the step's loss scale, it also writes the unscaled, unclipped `gradients/NAME`.
void DumpTensors(const Rank& rank, Device& device, const Executor& executor,
                 const std::filesystem::path& folder, int64_t step, std::optional<double> loss_scale);

std::string DumpName(int64_t step, int rank);

// Whether that rank writes a file of this name at some step.
bool NamesDump(const std::filesystem::path& path, int rank);

bool IsUneditedDump(const std::filesystem::path& path);

}  // namespace mplan
