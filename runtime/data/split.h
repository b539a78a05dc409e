#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "runtime/data/range.h"

namespace mplan {

// In the order of a plan's `split` and `requested_samples`.
enum class Split : uint8_t { kTrain, kValidation, kTest };
inline constexpr std::array kSplits = {Split::kTrain, Split::kValidation, Split::kTest};

std::string_view SplitName(Split split);

// The sequences that fall to a split. Missing weights count as zero.
Range SplitRange(std::span<const double> weights, Split split, int64_t sequences);

}  // namespace mplan
