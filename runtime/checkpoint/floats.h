// Conversions between fp32 and the type of stored or computed weights: F32, BF16 or F16.
#pragma once

#include <cstddef>
#include <span>

#include "schema/plan.pb.h"

namespace mplan {

// Rounds to the nearest, ties to even, as PyTorch does.
void Narrow(std::span<const float> values, pb::DType dtype, std::byte* out);
void Widen(const std::byte* values, pb::DType dtype, std::span<float> out);

}  // namespace mplan
