#include "compiler/config/stack.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "compiler/config/phase_tables.h"
#include "compiler/config/sources.h"
#include "compiler/config/text.h"
#include "compiler/config/values.h"

namespace mplan {
namespace {

constexpr int kOverridePrecedence = 1;
constexpr int kProfilePrecedence = -1'000'000;
constexpr size_t kLongestChain = 32;

Layer Stamped(Layer layer, const Source& source, int precedence) {
  for (auto& [name, setting] : layer.settings) {
    setting.file = source.path;
    setting.supplied = source.path.empty() || precedence == kProfilePrecedence;
    setting.precedence = precedence;
  }
  if (source.path.empty()) layer.tables.clear();
  return layer;
}

// Follows `extends` from the config to its last ancestor.
class Chain {
 public:
  Chain(const KeyTable& table, Diagnostics& diagnostics) : table_(table), diagnostics_(diagnostics) {}

  // Returns whether it reached the end.
  bool Follow(const Reference& reference, const std::optional<std::string>& text = std::nullopt) {
    const std::filesystem::path path = reference.name;
    std::optional<Source> source = text ? Source{reference.location.file, path.stem(), path, *text}
                                        : OpenSource(SourceKind::kConfig, reference, diagnostics_);
    if (!source || RefuseCycle(*source, reference) || RefuseLength(reference)) return false;
    std::optional<Document> document = ParseDocument(source->label, source->text, diagnostics_);
    if (!document) return false;

    std::vector<Node>& entries = document->root.children;
    std::optional<Node> parent;
    if (const auto found = std::ranges::find(entries, "extends", &Node::key); found != entries.end()) {
      parent = *found;
      entries.erase(found);
    }
    const int precedence = -static_cast<int>(layers_.size());
    PhaseTables& phases = phases_.emplace_back(TakePhaseTables(table_, *document, diagnostics_));
    for (PhaseLayer& phase : phases.own)
      phase.changes = Stamped(std::move(phase.changes), *source, precedence);
    layers_.push_back(Stamped(ReadLayer(table_, *document, "", diagnostics_), *source, precedence));
    sources_.push_back(*source);
    if (!parent) return !HasStrayExtends(document->root, /*top=*/true);
    return NamesOneConfig(*parent, *document) &&
           Follow({std::string(Trim(parent->text)), document->At(parent->position), source->path});
  }

  Stack Merge() const {
    Stack stack{.name = sources_.front().stem};
    for (const Layer& layer : layers_ | std::views::reverse) Overlay(table_, layer, stack.merged);
    for (const PhaseTables& phases : phases_ | std::views::reverse) AddPhases(table_, phases, stack.phases);
    for (const Source& source : sources_) stack.files.push_back(source.path);
    stack.merged.tables[""] = {.file = sources_.front().label};
    return stack;
  }

 private:
  // One that is misspelt or under a header has been reported, and the keys it would bring are unknown.
  static bool HasStrayExtends(const Node& table, bool top) {
    return std::ranges::any_of(table.children, [top](const Node& child) {
      return (top ? Nearest(child.key, {"extends"}).has_value() : child.key == "extends") ||
             HasStrayExtends(child, /*top=*/false);
    });
  }

  bool NamesOneConfig(const Node& node, const Document& document) {
    if (node.kind == Node::Kind::kString && !Trim(node.text).empty()) return true;
    if (node.kind == Node::Kind::kFaulty) return false;
    diagnostics_.push_back({.location = document.At(node.position),
                            .code = "wrong-type",
                            .message = "`extends` must name one preset or file, not " + Describe(node)});
    return false;
  }

  bool RefuseCycle(const Source& source, const Reference& reference) {
    const auto first = std::ranges::find_if(sources_, [&source](const Source& seen) {
      return seen.label == source.label || IsSameFile(seen.path, source.path);
    });
    if (first == sources_.end()) return false;
    std::string cycle;
    for (auto link = first; link != sources_.end(); ++link) cycle += link->label + " -> ";
    diagnostics_.push_back({.location = reference.location,
                            .code = "extends-cycle",
                            .message = fmt::format("a config extends itself: {}{}", cycle, first->label)});
    return true;
  }

  bool RefuseLength(const Reference& reference) {
    if (sources_.size() < kLongestChain) return false;
    diagnostics_.push_back(
        {.location = reference.location,
         .code = "too-large",
         .message = fmt::format("a chain of `extends` has at most {} configs", kLongestChain)});
    return true;
  }

  const KeyTable& table_;
  Diagnostics& diagnostics_;
  std::vector<Source> sources_;
  std::vector<Layer> layers_;
  std::vector<PhaseTables> phases_;
};

bool DescribesSite(const std::string& key) {
  return (key.starts_with("cluster.") && key != "cluster.profile") || key.starts_with("job.") ||
         key == "parallel.net" || key.starts_with("parallel.nccl.");
}

std::optional<Layer> ReadProfile(const KeyTable& table, const Source& source, Diagnostics& diagnostics) {
  const std::optional<Document> document = ParseDocument(source.label, source.text, diagnostics);
  if (!document) return std::nullopt;

  // A file with nothing but hardware keys needs no header.
  const std::vector<Node>& entries = document->root.children;
  const bool has_tables = std::ranges::find(entries, Node::Kind::kTable, &Node::kind) != entries.end();
  Layer layer = ReadLayer(table, *document, has_tables ? "" : "cluster", diagnostics);
  for (auto& [key, setting] : layer.settings) {
    if (DescribesSite(key) || !setting.value) continue;
    diagnostics.push_back({.location = setting.location,
                           .code = "not-in-profile",
                           .message = fmt::format("a cluster profile cannot set `{}`", key),
                           .hints = {"move it to the config"}});
    setting.value.reset();
  }
  return Stamped(std::move(layer), source, kProfilePrecedence);
}

// The profile lies under all else, so a hardware key overrides it wherever it was written.
void ApplyProfile(const KeyTable& table, Stack& stack, Diagnostics& diagnostics) {
  Layer& merged = stack.merged;
  const auto found = merged.settings.find("cluster.profile");
  if (found == merged.settings.end()) return;
  Setting& setting = found->second;
  if (!setting.value || setting.value == Value("")) return;
  const Reference reference{std::get<std::string>(*setting.value), setting.location, setting.file};
  const std::optional<Source> source = OpenSource(SourceKind::kProfile, reference, diagnostics);
  std::optional<Layer> profile = source ? ReadProfile(table, *source, diagnostics) : std::nullopt;
  if (!source || !profile) {
    setting.value.reset();
    return;
  }
  stack.files.push_back(source->path);
  if (source->path.empty()) setting.value = source->stem;
  Overlay(table, merged, *profile);
  merged = std::move(*profile);
}

}  // namespace

std::optional<Stack> ReadStack(const KeyTable& table, const std::string& name,
                               const std::vector<std::string>& overrides, Diagnostics& diagnostics,
                               const std::optional<std::string>& text) {
  Chain chain(table, diagnostics);
  const bool complete = chain.Follow({.name = name, .location = {.file = ToValidUtf8(name)}}, text);
  Stack stack = complete ? chain.Merge() : Stack{};
  bool understood = true;
  for (const std::string& assignment : overrides) {
    // The phases of a config that could not be read are unknown.
    if (complete || !assignment.starts_with("phase.")) ApplyOverride(table, assignment, stack, diagnostics);
    understood = understood && assignment.find('=') != std::string::npos;
  }
  if (!complete || !understood) return std::nullopt;
  ApplyProfile(table, stack, diagnostics);
  return stack;
}

void ApplyOverride(const KeyTable& table, const std::string& assignment, Stack& stack,
                   Diagnostics& diagnostics) {
  const auto [target, own] = FindOverridden(assignment, stack, diagnostics);
  if (target == nullptr) return;
  Layer layer = ReadOverride(table, own, diagnostics);
  for (auto& [key, setting] : layer.settings) setting.precedence = kOverridePrecedence;
  layer.tables.clear();
  Overlay(table, layer, *target);
}

}  // namespace mplan
