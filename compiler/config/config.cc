#include "compiler/config/config.h"

#include <map>
#include <utility>

#include "compiler/config/phases.h"
#include "compiler/config/resolve.h"
#include "compiler/config/stack.h"

namespace mplan {
namespace {

std::optional<Config> ResolveStack(KeyTable& table, const Stack& stack, Diagnostics& diagnostics) {
  if (!stack.phases.empty()) return ResolvePhases(stack, diagnostics);
  return Resolve(table, stack.name, stack.merged, diagnostics);
}

}  // namespace

std::optional<Config> LoadConfig(const ConfigSource& source, Diagnostics& diagnostics) {
  Diagnostics found;
  KeyTable table;
  const std::optional<Stack> stack = ReadStack(table, source.name, source.overrides, found, source.text);
  std::optional<Config> config = stack ? ResolveStack(table, *stack, found) : std::nullopt;
  // A key can seem idle only because of an error elsewhere.
  if (!config) std::erase_if(found, [](const Diagnostic& one) { return one.code == "no-effect"; });
  std::multimap<std::pair<std::string, int>, Diagnostic> by_line;
  for (const Diagnostic& one : found) by_line.emplace(std::pair(one.location.file, one.location.line), one);
  for (auto& [line, one] : by_line) diagnostics.push_back(std::move(one));
  return config;
}

std::vector<const Config*> PhasesOf(const Config& config) {
  std::vector<const Config*> phases = {&config};
  for (const Config& later : config.later_phases) phases.push_back(&later);
  return phases;
}

std::optional<Config> LoadVariant(Stack stack, const std::vector<std::string>& overrides) {
  KeyTable table;
  Diagnostics ignored;
  for (const std::string& assignment : overrides) ApplyOverride(table, assignment, stack, ignored);
  return Resolve(table, stack.name, stack.merged, ignored);
}

}  // namespace mplan
