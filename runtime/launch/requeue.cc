#include "runtime/launch/requeue.h"

#include <cstdlib>
#include <filesystem>

namespace mplan {

void ForbidRequeue() {
  std::error_code ignored;
  if (const char* mark = std::getenv("MRUN_SAVED_MARK")) std::filesystem::remove(mark, ignored);
}

}  // namespace mplan
