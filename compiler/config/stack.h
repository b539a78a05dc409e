// Everything that a config says: its profile, the files it extends, itself, then each `--set`.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "compiler/config/layer.h"

namespace mplan {

// One `[[phase]]`: what it changes of the phase before.
struct PhaseLayer {
  std::string name;   // Without one of its own, its number.
  Location location;  // Of its header.
  Layer changes;
};

struct Stack {
  std::string name;                          // The config's, without folder and extension.
  Layer merged;                              // Its table "" is the config file.
  std::vector<std::filesystem::path> files;  // All that were read. A preset's is empty.
  std::vector<PhaseLayer> phases;            // After the first, which is `merged`.
};

// Returns nothing if a part could not be read, since any key might then have any value.
// With `text`, the named file is not opened.
std::optional<Stack> ReadStack(const KeyTable& table, const std::string& name,
                               const std::vector<std::string>& overrides, Diagnostics& diagnostics,
                               const std::optional<std::string>& text);

// Lays one more `--set` on top, or with `phase.NAME.KEY=VALUE` on that phase. It cannot change the profile of
// a stack that has been read.
void ApplyOverride(const KeyTable& table, const std::string& assignment, Stack& stack,
                   Diagnostics& diagnostics);

}  // namespace mplan
