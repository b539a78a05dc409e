#pragma once

#include <algorithm>
#include <vector>

#include "schema/operands.h"
#include "schema/schedule.h"

namespace mplan {

// The update ends a step, when no micro-batch is in flight. So its scratch memory may lie over the slots.
inline bool IsUpdate(const pb::Block& block) {
  return RunsOnce(block) && std::ranges::any_of(block.ops(), &pb::Op::has_prepare_update);
}

// For each buffer: whether it is scratch memory that the update alone uses.
inline std::vector<bool> UpdateScratch(const pb::Program& program) {
  std::vector<bool> scratch(program.buffers_size());
  for (const bool of_update : {true, false}) {
    for (const pb::Block& block : program.blocks()) {
      if (IsUpdate(block) != of_update) continue;
      for (const pb::Op& op : block.ops()) {
        for (const Operand& operand : Operands(op)) {
          const auto buffer = static_cast<int>(program.tensors(static_cast<int>(operand.tensor)).buffer());
          scratch[buffer] = of_update && program.buffers(buffer).lifetime() == pb::Buffer::BLOCK;
        }
      }
    }
  }
  return scratch;
}

}  // namespace mplan
