// What a layer keeps leaves for the host beside the next layer's forward pass, and returns beside that
// layer's backward pass. So a stage's last layer keeps its own.

#include <algorithm>
#include <iterator>
#include <map>

#include "compiler/ir/renaming.h"
#include "compiler/ir/uses.h"
#include "compiler/ops/ops.h"
#include "compiler/passes/passes.h"

namespace mplan {
namespace {

// Statistics and indices are not worth a copy each: they are this much smaller than the largest value.
constexpr uint64_t kSmallest = 32;

// The layers between which a value only waits.
struct Rest {
  int last_forward = kBatchLayer;
  int first_backward = kBatchLayer;
};

std::map<TensorId, Rest> RestsOf(const Tensors& tensors, const Stage& stage) {
  std::map<TensorId, Rest> rests;
  for (const Instruction& instruction : stage.training.code) {
    for (const Operand& operand : Operands(instruction.op)) {
      const TensorId whole = tensors.Whole(operand.tensor);
      if (tensors.buffer(whole).kind() != pb::Buffer::ACTIVATION) continue;
      if (instruction.phase == Phase::kForward) {
        rests[whole].last_forward = std::max(rests[whole].last_forward, instruction.layer);
      } else if (const auto kept = rests.find(whole); kept != rests.end()) {
        kept->second.first_backward = std::max(kept->second.first_backward, instruction.layer);
      }
    }
  }
  // A message has its place in the slot anyway.
  for (const auto* crossings : {&stage.training.inputs, &stage.training.outputs}) {
    for (const Crossing& crossing : *crossings) rests.erase(tensors.Whole(crossing.value));
  }
  const auto has_next = [&stage](int layer) { return stage.HasLayer(layer) && stage.HasLayer(layer + 1); };
  std::erase_if(rests, [&](const auto& entry) {
    return !has_next(entry.second.last_forward) || !has_next(entry.second.first_backward);
  });
  uint64_t largest = 0;
  for (const auto& [id, rest] : rests) largest = std::max(largest, tensors.buffer(id).bytes());
  std::erase_if(rests,
                [&](const auto& entry) { return tensors.buffer(entry.first).bytes() * kSmallest < largest; });
  return rests;
}

void Offload(Module& module, Stage& stage) {
  Tensors& tensors = module.tensors;
  Renaming returned(tensors);
  // Each goes before the first op of that phase and layer.
  std::map<std::pair<Phase, int>, Code> copies;
  for (const auto& [id, rest] : RestsOf(tensors, stage)) {
    const std::string name = tensors.buffer(id).name();
    const TensorId stored =
        tensors.New(name + ".host", tensors.TypeOf(id), pb::Buffer::ACTIVATION, pb::Buffer::HOST);
    const auto copy = [&](Phase phase, int layer, TensorId x, TensorId out) {
      Builder b(module, copies[{phase, layer + 1}]);
      b.Named(name + (phase == Phase::kForward ? ".offload" : ".reload")).Enter(layer + 1, phase);
      CopyBeside(b, x, out);
    };
    copy(Phase::kForward, rest.last_forward, id, stored);
    copy(Phase::kBackward, rest.first_backward, stored, returned.Replace(id));
  }
  Code code;
  for (Instruction& next : stage.training.code) {
    if (auto due = copies.extract({next.phase, next.layer}))
      std::ranges::move(due.mapped(), std::back_inserter(code));
    if (next.phase != Phase::kForward) returned.Apply(next.op);
    code.push_back(std::move(next));
  }
  stage.training.code = std::move(code);
}

}  // namespace

void OffloadActivations(Module& module) {
  if (!module.spec.train.offload_activations) return;
  for (Stage& stage : module.stages) Offload(module, stage);
}

}  // namespace mplan
