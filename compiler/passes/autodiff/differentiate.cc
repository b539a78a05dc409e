#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "compiler/ir/uses.h"
#include "compiler/ops/ops.h"
#include "compiler/passes/passes.h"
#include "schema/visit.h"

namespace mplan {
namespace {

// A message needs a buffer of its own, which both of its ends name alike.
void SendGradients(Graph& graph, Gradients& gradients) {
  Builder& b = gradients.builder();
  std::vector<TensorId> messages;
  messages.reserve(graph.outputs.size() + graph.inputs.size());
  for (const Crossing& output : graph.outputs) messages.push_back(output.gradient);
  for (Crossing& input : graph.inputs) {
    const std::string name = "d_" + b.tensors().buffer(input.value).name();
    b.Named(name);
    input.gradient = gradients.Of(input.value);
    if (input.gradient == kNoTensor) continue;
    if (std::ranges::find(messages, input.gradient) != messages.end())
      input.gradient = CopyInto(b, input.gradient, gradients.NewFor(input.value)).out();
    b.tensors().Rename(messages.emplace_back(input.gradient), name);
  }
}

// `next` is the following stage's, if there is one. It decides which outputs have a gradient.
Code Backward(Module& module, Graph& graph, const Graph* next) {
  Code backward;
  Gradients gradients(module, graph.losses, backward);
  gradients.builder().Enter(kBatchLayer, Phase::kBackward);
  for (size_t index = 0; index < graph.outputs.size(); ++index) {
    if (const TensorId sent = next->inputs[index].gradient; sent != kNoTensor) {
      graph.outputs[index].gradient = module.tensors.NewLike(sent);
      gradients.Give(graph.outputs[index].value, graph.outputs[index].gradient);
    }
  }
  for (Instruction& forward : std::views::reverse(graph.code)) {
    const auto has_gradient = [&gradients](TensorId result) { return gradients.Reach(result); };
    if (std::ranges::none_of(Results(module.tensors, forward.op), has_gradient)) continue;
    gradients.Enter(forward);
    VisitOp(forward.op, [&gradients](const auto& op) { RulesOf(op).differentiate(op, gradients); });
  }
  SendGradients(graph, gradients);
  return backward;
}

// Where two stages of one rank share a weight, the later stage starts its gradient.
void JoinSums(const Tensors& tensors, Code& backward, std::unordered_set<TensorId>& started) {
  for (Instruction& instruction : backward) {
    if (instruction.op.accumulation() != pb::Op::ADD_AFTER_FIRST) continue;
    for (const Operand& operand : Operands(instruction.op)) {
      if (operand.field->use == pb::SUM && tensors.Lasts(operand.tensor) &&
          !started.insert(operand.tensor).second)
        instruction.op.set_accumulation(pb::Op::ADD);
    }
  }
}

}  // namespace

void Differentiate(Module& module) {
  std::unordered_set<TensorId> started;
  const Graph* next = nullptr;
  for (Stage& stage : std::views::reverse(module.stages)) {
    Code backward = Backward(module, stage.training, next);
    JoinSums(module.tensors, backward, started);
    std::ranges::move(backward, std::back_inserter(stage.training.code));
    next = &stage.training;
  }
}

}  // namespace mplan
