#include "compiler/config/phase_tables.h"

#include <fmt/core.h>

#include <algorithm>

#include "compiler/config/text.h"
#include "compiler/config/values.h"

namespace mplan {
namespace {

// Each is compiled and proved by itself.
constexpr size_t kMostPhases = 100;

// A number would be taken for a phase's place, and a dot would end the name in `--set`.
bool IsPhaseName(const Node& node) {
  return node.kind == Node::Kind::kString && !node.text.empty() && IsLetter(node.text.front()) &&
         std::ranges::all_of(node.text, [](char c) { return IsNameCharacter(c) || c == '-'; });
}

std::string TakeName(Node& phase, const Document& document, const std::vector<PhaseLayer>& earlier,
                     Diagnostics& diagnostics) {
  const auto found = std::ranges::find(phase.children, "name", &Node::key);
  if (found == phase.children.end()) return "";
  const Node name = std::move(*found);
  phase.children.erase(found);
  if (name.kind == Node::Kind::kFaulty) return "";
  if (!IsPhaseName(name)) {
    diagnostics.push_back({.location = document.At(name.position),
                           .code = "bad-phase",
                           .message = "a phase's name is a letter, and then letters, digits, `-` and `_`",
                           .hints = {R"(for example: name = "long-context")"}});
    return "";
  }
  const auto same = std::ranges::find(earlier, name.text, &PhaseLayer::name);
  if (same == earlier.end()) return name.text;
  diagnostics.push_back({.location = document.At(name.position),
                         .code = "bad-phase",
                         .message = fmt::format("two phases are called `{}`", name.text),
                         .notes = {"the first is at " + FormatPlace(same->location)}});
  return "";
}

}  // namespace

PhaseTables TakePhaseTables(const KeyTable& table, Document& document, Diagnostics& diagnostics) {
  std::vector<Node>& entries = document.root.children;
  const auto found = std::ranges::find(entries, "phase", &Node::key);
  if (found == entries.end()) return {};
  Node list = std::move(*found);
  entries.erase(found);
  if (list.kind == Node::Kind::kFaulty) return {};
  const auto is_table = [](const Node& node) { return node.kind == Node::Kind::kTable; };
  if (list.kind != Node::Kind::kList || !std::ranges::all_of(list.children, is_table)) {
    diagnostics.push_back({.location = document.At(list.key_position),
                           .code = "wrong-type",
                           .message = "`phase` must be a list of tables, not " + Describe(list),
                           .hints = {"start each phase with the line `[[phase]]`, in double brackets"}});
    return {};
  }
  if (list.children.size() >= kMostPhases) {
    diagnostics.push_back({.location = document.At(list.children[kMostPhases - 1].position),
                           .code = "too-large",
                           .message = fmt::format("a config has at most {} phases", kMostPhases)});
    return {};
  }

  PhaseTables phases{.clears = list.children.empty()};
  for (Node& node : list.children) {
    PhaseLayer phase{.name = TakeName(node, document, phases.own, diagnostics),
                     .location = document.At(node.position)};
    std::swap(document.root, node);
    phase.changes = ReadLayer(table, document, "", diagnostics);
    std::swap(document.root, node);
    phases.own.push_back(std::move(phase));
  }
  return phases;
}

void AddPhases(const KeyTable& table, const PhaseTables& added, std::vector<PhaseLayer>& phases) {
  if (added.clears) phases.clear();
  for (const PhaseLayer& phase : added.own) {
    if (const auto same = std::ranges::find(phases, phase.name, &PhaseLayer::name); same != phases.end()) {
      Overlay(table, phase.changes, same->changes);
      continue;
    }
    phases.push_back(phase);
    if (phase.name.empty()) phases.back().name = std::to_string(phases.size() + 1);
  }
}

std::pair<Layer*, std::string> FindOverridden(const std::string& assignment, Stack& stack,
                                              Diagnostics& diagnostics) {
  constexpr std::string_view kPrefix = "phase.";
  if (!assignment.starts_with(kPrefix)) return {&stack.merged, assignment};
  const size_t end = assignment.find_first_of(".=", kPrefix.size());
  const std::string name = assignment.substr(kPrefix.size(), end - kPrefix.size());
  const bool has_key = end != std::string::npos && assignment[end] == '.';
  std::vector<std::string> names;
  for (PhaseLayer& phase : stack.phases) {
    names.push_back(phase.name);
    if (has_key && (name == phase.name || name == std::to_string(names.size() + 1)))
      return {&phase.changes, assignment.substr(end + 1)};
  }
  diagnostics.push_back(
      {.location = {.file = "--set"},
       .code = "bad-override",
       .message = has_key ? fmt::format("the config has no `[[phase]]` called `{}`", Printable(name))
                          : "expected phase.NAME.KEY=VALUE",
       .hints = {names.empty() ? "without `phase.NAME.`, a key is set in the config's own tables"
                               : "NAME is " + Alternatives(names, "`")}});
  return {nullptr, ""};
}

}  // namespace mplan
