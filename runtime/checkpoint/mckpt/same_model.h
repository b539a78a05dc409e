#pragma once

#include "runtime/checkpoint/checkpoint.h"

namespace mplan {

// Throws, with the differences, unless the two would compute the same from the same weights, and their ids
// stand for the same text as far as they record it.
void RequireSameModel(const Checkpoint& first, const Checkpoint& other);

}  // namespace mplan
