#pragma once

#include <functional>
#include <vector>

#include "compiler/ir/module.h"

namespace mplan {

// For each transfer, moves an earlier GEMM to just after it, where that changes no value and leaves no other
// transfer bare. Returns the new places of the transfers that have one.
std::vector<size_t> SinkGemms(const Tensors& tensors, Code& code,
                              const std::function<bool(const Instruction&)>& is_transfer);

}  // namespace mplan
