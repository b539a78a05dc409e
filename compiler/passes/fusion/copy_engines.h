// All-gathers within a node that copy engines run, through peer memory.
#pragma once

#include "compiler/cost/network.h"
#include "compiler/ir/module.h"

namespace mplan {

class CopyEngines {
 public:
  explicit CopyEngines(Module& module) : module_(module) {}

  // Whether they should run a collective in so many chunks. They spare the GEMMs beside the `hidden` chunks a
  // slowdown, for a copy of the rank's own share.
  bool Win(const pb::Op& transfer, int64_t chunks = 1, int64_t hidden = 1) const;

  // Appends that copy to the code, which the gather must follow.
  void TakeOver(Instruction& gather, Code& code) const;

 private:
  Module& module_;
  Hardware hardware_ = DataSheetOf(module_.plan);
  Network network_{module_.plan, hardware_};
};

}  // namespace mplan
