// Reads the `[[phase]]` tables. phases.h makes configs of them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "compiler/config/stack.h"

namespace mplan {

// Those of one file. One without a name has none yet.
struct PhaseTables {
  std::vector<PhaseLayer> own;
  bool clears = false;  // `phase = []` drops those of the config that it extends.
};

// Takes them out of the document.
PhaseTables TakePhaseTables(const KeyTable& table, Document& document, Diagnostics& diagnostics);

// One with the name of an earlier phase changes that, and any other follows them.
void AddPhases(const KeyTable& table, const PhaseTables& added, std::vector<PhaseLayer>& phases);

// The layer that a `--set` is for, and its KEY=VALUE there. Null if it names a phase that does not exist.
std::pair<Layer*, std::string> FindOverridden(const std::string& assignment, Stack& stack,
                                              Diagnostics& diagnostics);

}  // namespace mplan
