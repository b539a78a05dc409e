#pragma once

#include <chrono>
#include <thread>

#include "runtime/comm/collectives.h"
#include "runtime/device/device.h"

namespace mplan {

// A blocking wait would never end once a peer has died. `collectives` is null for a rank that is alone.
inline void Await(Fence& fence, Collectives* collectives,
                  std::chrono::microseconds pause = std::chrono::microseconds(200)) {
  while (!fence.Reached()) {
    if (collectives != nullptr) collectives->Poll();
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace mplan
