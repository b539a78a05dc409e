#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compiler/config/diagnostics.h"
#include "compiler/config/spec.h"
#include "schema/plan.pb.h"

namespace mplan {

// What the user named on the command line.
struct ConfigSource {
  std::string name;                    // A file, or a preset with or without ".toml".
  std::vector<std::string> overrides;  // Each `--set KEY=VALUE`.
  std::optional<std::string> text;     // Of a file that has not been written yet.
};

struct Config {
  Spec spec;
  // The parts of the plan that need no compiling: its name, its config_json and those of PlanSettings.
  pb::Plan settings;
  Origins origins;  // Where each key's value was written. In a later phase, "" gives its header.
  std::vector<Config> later_phases;  // Of the first, which the rest describes.
};

// Reports every independent fault, and returns nothing if there is an error among them.
std::optional<Config> LoadConfig(const ConfigSource& source, Diagnostics& diagnostics);

// A config without phases is its own only one.
std::vector<const Config*> PhasesOf(const Config& config);

struct Stack;

// What further overrides make of a config that has been read without an error, if that is valid. It opens no
// file, and gives the first phase alone.
std::optional<Config> LoadVariant(Stack stack, const std::vector<std::string>& overrides);

}  // namespace mplan
