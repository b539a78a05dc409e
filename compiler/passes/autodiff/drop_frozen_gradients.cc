#include <unordered_set>
#include <utility>

#include "compiler/ir/uses.h"
#include "compiler/ops/ops.h"
#include "compiler/passes/passes.h"

namespace mplan {
namespace {

// A frozen weight's gradient goes to scratch memory. An op that makes nothing else is then dead code.
void Divert(Module& module, const std::unordered_set<TensorId>& frozen, Graph& graph) {
  Tensors& tensors = module.tensors;
  Code code;
  Builder b(module, code);
  for (Instruction& next : graph.code) {
    std::vector<TensorId> unwanted;
    for (const Operand& operand : Operands(next.op)) {
      if (!frozen.contains(operand.tensor)) continue;
      unwanted.push_back(tensors.New("unwanted", tensors.TypeOf(operand.tensor), pb::Buffer::WORKSPACE));
      SetOperand(next.op, operand, unwanted.back());
    }
    if (!unwanted.empty() && !MakesWeightGradient(tensors, next.op)) {
      next.op.set_accumulation(pb::Op::OVERWRITE);
    } else {
      b.Named(next.op.name() + ".unwanted").Enter(next.layer, next.phase);
      for (const TensorId sum : unwanted) Zero(b, sum);
    }
    code.push_back(std::move(next));
  }
  graph.code = std::move(code);
}

}  // namespace

void DropFrozenGradients(Module& module) {
  std::unordered_set<TensorId> frozen;
  for (const Weight& weight : module.weights) {
    if (weight.IsFrozen()) frozen.insert(weight.gradient);
  }
  if (frozen.empty()) return;
  for (size_t stage = 0; stage < module.stages.size(); ++stage) {
    Graph& graph = module.stages[stage].training;
    Divert(module, frozen, graph);
    RemoveDeadCode(module.tensors, graph);
    const Readers readers = CountReaders(module.tensors, graph);
    for (size_t index = 0; index < graph.outputs.size(); ++index) {
      if (!readers.contains(graph.outputs[index].gradient))
        graph.outputs[index].gradient = module.stages[stage + 1].training.inputs[index].gradient = kNoTensor;
    }
  }
}

}  // namespace mplan
