// The marks by which a hang report names an op.
#pragma once

#include <span>
#include <vector>

#include "runtime/exec/progress.h"

namespace mplan {

// Around the op's kernel, on its own stream.
void MarkOp(Progress& progress, const pb::Op& op, Kernel& kernel);

// On a GPU each mark is a kernel, so only the ops that can hang get them. On a side stream, it would wait for
// an SM until the main stream's GEMM ends, and a write without a kernel takes up to 25 us.
bool IsMarkedOnGpu(const pb::Op& op);

// So there the main stream marks where it awaits the collectives of the others. `ops` are the kernels'.
std::vector<StreamedKernel> MarkWaits(Progress& progress, std::vector<StreamedKernel> kernels,
                                      std::span<const pb::Op* const> ops);

}  // namespace mplan
