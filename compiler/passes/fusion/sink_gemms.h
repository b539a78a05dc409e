#pragma once

#include <functional>
#include <vector>

#include "compiler/ir/module.h"

namespace mplan {

// For each transfer, moves one of the `most_back` GEMMs before it to just after it, where that changes no
// value and leaves no other transfer bare. Returns the new places of the transfers that have one.
std::vector<size_t> SinkGemms(const Tensors& tensors, Code& code, int most_back,
                              const std::function<bool(const Instruction&)>& is_transfer);

}  // namespace mplan
