// The experts' all-gathers and reduce-scatters start as soon as they can, beside whatever does not need them:
// the router, the shared expert and the weights' gradients.

#include <algorithm>
#include <ranges>
#include <span>

#include "compiler/passes/fusion/conflicts.h"
#include "compiler/passes/fusion/copy_engines.h"
#include "compiler/passes/passes.h"
#include "schema/rank.h"

namespace mplan {
namespace {

struct Node {
  Instruction* instruction = nullptr;
  std::vector<BufferAccess> accesses;
  bool is_marked = false;
};

bool IsExchange(const Instruction& instruction) {
  return instruction.op.collective().axis() == pb::EXPERT_GROUP;
}

// Marks the nodes that cannot pass `end`, directly or through others. They come in the order away from it.
void MarkBound(const Node& end, auto&& nodes) {
  std::vector<BufferAccess> bound = end.accesses;
  for (Node& node : nodes) {
    node.is_marked = Conflict(bound, node.accesses);
    if (node.is_marked) bound.insert(bound.end(), node.accesses.begin(), node.accesses.end());
  }
}

// The exchange is the last node. What it does not need goes behind it, and of the rest, what needs the
// exchange before goes last.
void Hoist(std::span<Node> nodes, const Node* earlier) {
  MarkBound(nodes.back(), nodes.first(nodes.size() - 1) | std::views::reverse);
  nodes.back().is_marked = true;
  const size_t needed = nodes.size() - std::ranges::stable_partition(nodes, &Node::is_marked).size() - 1;
  if (earlier == nullptr) return;
  MarkBound(*earlier, nodes.first(needed));
  std::ranges::stable_partition(nodes.first(needed), [](const Node& node) { return !node.is_marked; });
}

void StartEarly(const Tensors& tensors, Code& code) {
  std::vector<Node> nodes;
  nodes.reserve(code.size());
  for (Instruction& next : code) {
    nodes.push_back({.instruction = &next, .accesses = AccessesOf(tensors, next.op)});
    if (!IsExchange(next)) continue;
    next.op.set_stream(kExpertStream);
    size_t first = nodes.size() - 1;
    const auto is_near = [&next](const Instruction& other) {
      return other.phase == next.phase && other.layer == next.layer;
    };
    while (first > 0 && is_near(*nodes[first - 1].instruction) && !IsExchange(*nodes[first - 1].instruction))
      --first;
    Hoist(std::span(nodes).subspan(first),
          first > 0 && IsExchange(*nodes[first - 1].instruction) ? &nodes[first - 1] : nullptr);
  }
  Code reordered;
  reordered.reserve(code.size());
  for (const Node& node : nodes) reordered.push_back(std::move(*node.instruction));
  code = std::move(reordered);
}

// One stream keeps a group's collectives in order, whichever of two woven passes they belong to.
void LeaveMainStream(Code& code) {
  for (Instruction& next : code) {
    if (!next.op.has_collective() || next.op.stream() != 0) continue;
    const pb::Axis axis = next.op.collective().axis();
    next.op.set_stream(axis == pb::TENSOR || axis == pb::KV_HEAD ? kTensorStream : kContextStream);
  }
}

// A rank shares its arena with one group, and the tensor group comes first.
bool CanUsePeerMemory(Module& module) {
  const auto has_copy_engines = [](const Instruction& next) {
    return next.op.collective().by_copy_engines();
  };
  return module.spec.parallel.peer_memory &&
         module.spec.cluster.gpus_per_node % GroupSize(module.plan, pb::EXPERT_GROUP) == 0 &&
         std::ranges::none_of(module.Graphs(), [&](const Graph* graph) {
           return std::ranges::any_of(graph->code, has_copy_engines);
         });
}

// Of the tokens and their gradients. What only steers them is too small to gain.
void GatherByCopyEngines(Module& module) {
  const CopyEngines copy_engines(module);
  for (Graph* graph : module.Graphs()) {
    Code code;
    for (Instruction& next : graph->code) {
      if (IsExchange(next) &&
          module.tensors.TypeOf(next.op.collective().x()).cols == module.spec.model.hidden &&
          copy_engines.Win(next.op))
        copy_engines.TakeOver(next, code);
      code.push_back(std::move(next));
    }
    graph->code = std::move(code);
  }
}

}  // namespace

void OverlapExchanges(Module& module) {
  if (!module.spec.parallel.GathersTokens()) return;
  if (CanUsePeerMemory(module)) GatherByCopyEngines(module);
  for (Graph* graph : module.Graphs()) StartEarly(module.tensors, graph->code);
  if (!module.spec.parallel.WeavesPasses()) return;
  for (Stage& stage : module.stages) LeaveMainStream(stage.training.code);
}

}  // namespace mplan
