#pragma once

#include <cstdint>
#include <filesystem>

namespace mplan {

// Compares the weights and gradients that `ranks` ranks dumped after a step with those of one rank alone. For
// each tensor the error is |a - b| / (|b| + the norm over all tensors of its kind / 1000). Returns the
// largest. Throws, naming the tensor, if that is beyond the tolerance, or if the ranks disagree or leave a
// gap.
double CompareDumps(const std::filesystem::path& folder, int ranks, const std::filesystem::path& reference,
                    int64_t step, double tolerance);

}  // namespace mplan
