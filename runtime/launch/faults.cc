#include "runtime/launch/faults.h"

#include <cstdlib>
#include <fstream>

#include "runtime/comm/communication_error.h"
#include "runtime/kernels/device_error.h"

namespace mplan {

std::string_view KindOfFault(const std::exception& error) {
  const bool is_hardwares = dynamic_cast<const CommunicationError*>(&error) != nullptr ||
                            dynamic_cast<const DeviceError*>(&error) != nullptr;
  return is_hardwares ? kHardwareFault : kLastingError;
}

void NoteFault(std::string_view kind, int rank, std::string_view node) {
  const char* path = std::getenv(kFaultFileVariable);
  if (path == nullptr) return;
  std::ofstream(path, std::ios::app) << fmt::format(
      "{} {} {}\n", kind, rank == kUnknownRank ? "-" : std::to_string(rank), node.empty() ? "-" : node);
}

}  // namespace mplan
