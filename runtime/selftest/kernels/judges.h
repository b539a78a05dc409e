// For the kernels that `Faults` cannot compare with their twins. Each lists what is wrong, as it does.
#pragma once

#include <string>

#include "runtime/selftest/kernels/compare.h"

namespace mplan {

// Of a case from AddFusedAndApart. A twin's last bit can fall the other way, which FP8 would magnify. So the
// fused kernel must give the bits of the plain one, which has its own case, followed by a Quantize.
std::string FusionFaults(Device& gpu, const Case& c);

// Of a case of PrepareUpdates, whose results are the fields of a StepState.
std::string StateFaults(Device& gpu, const Case& c);

// Of both passes of attention over one sequence that is as long as a head. cuDNN draws its own mask, so each
// weight must be the twin's, scaled, or else dropped in both passes.
std::string DropoutFaults(Device& gpu, const Case& c);

}  // namespace mplan
