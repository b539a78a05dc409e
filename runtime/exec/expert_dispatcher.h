#pragma once

#include <cstdint>
#include <memory>

#include "runtime/comm/collectives.h"

namespace mplan {

// Runs the dispatch and the combine (ExpertAllToAll), whose messages' sizes are known only on the device.
class ExpertDispatcher {
 public:
  ExpertDispatcher(const Rank& rank, Device& device, Collectives& collectives);

  // `counts_are_read` says that the all-to-all before it has the same offsets, so the host need not wait.
  Kernel Bind(const pb::ExpertAllToAll& op, const Binding& binding, bool counts_are_read);

 private:
  void Run(View sorted, View arrived, bool combine, float seconds);

  const Rank& rank_;
  Device& device_;
  Collectives& collectives_;
  int64_t experts_;
  int32_t* host_offsets_;
  std::unique_ptr<Fence> offsets_read_;
};

}  // namespace mplan
