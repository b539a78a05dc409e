#pragma once

#include <string>

namespace mplan {

// Where a GPU is on the PCI bus, as in "0000:3B:00.0". It does not open the GPU.
std::string GpuAddress(int ordinal);

}  // namespace mplan
