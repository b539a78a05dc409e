#include <algorithm>
#include <unordered_set>

#include "compiler/ir/renaming.h"
#include "compiler/passes/passes.h"
#include "compiler/pipeline/stage_layers.h"

namespace mplan {
namespace {

// The residual stream: the last thing that a layer makes.
TensorId Result(const Instruction& last) {
  const std::vector<Operand> operands = Operands(last.op);
  return std::ranges::find_if(operands, &Operand::writes)->tensor;
}

// A copy of the batch instructions that `body` depends on, for a stage to run by itself.
Code BatchFor(const Code& body, const Code& whole, const Tensors& tensors) {
  std::unordered_set<TensorId> needed;
  const auto need_inputs = [&](const Instruction& instruction) {
    for (const Operand& operand : Operands(instruction.op)) {
      if (operand.reads) needed.insert(tensors.Whole(operand.tensor));
    }
  };
  std::ranges::for_each(body, need_inputs);
  Code batch;
  const auto end =
      std::ranges::find_if(whole, [](const Instruction& next) { return next.layer != kBatchLayer; });
  for (auto next = std::make_reverse_iterator(end); next != whole.rend(); ++next) {
    const auto is_needed = [&](const Operand& operand) {
      return operand.writes && needed.contains(operand.tensor);
    };
    if (std::ranges::none_of(Operands(next->op), is_needed)) continue;
    need_inputs(*next);
    batch.insert(batch.begin(), *next);
  }
  return batch;
}

// The instructions of layers [first, end).
Graph Cut(const Code& whole, int first, int end, Renaming renaming, Tensors& tensors) {
  const auto from = std::ranges::lower_bound(whole, first, {}, &Instruction::layer);
  const auto to = std::ranges::lower_bound(whole, end, {}, &Instruction::layer);
  const Code body(from, to);
  Graph graph{.code = BatchFor(body, whole, tensors)};
  for (const Instruction& instruction : graph.code) renaming.ReplaceResults(instruction.op);
  graph.code.insert(graph.code.end(), body.begin(), body.end());
  for (Instruction& instruction : graph.code) renaming.Apply(instruction.op);
  if (first != kEmbeddingLayer) graph.input = Result(*std::prev(from));
  if (to != whole.end()) graph.output = Result(*std::prev(to));
  return graph;
}

// The last stage gets a tied embedding of its own. It starts equal and gets the same updates.
void CopyTiedEmbedding(Module& module, Renaming& last_stage) {
  Weight& embedding = *std::ranges::find(module.weights, Units::kVocabulary, &Weight::units);
  embedding.on_two_stages = true;
  Weight copy = embedding;
  copy.value = last_stage.Replace(embedding.value);
  copy.gradient = module.tensors.NewLike(embedding.gradient);
  module.weights.push_back(copy);
}

}  // namespace

void CutStages(Module& module) {
  const Spec& spec = module.spec;
  const std::vector<int64_t> counts = StageLayers(spec);
  const Stage whole = std::move(module.stages.front());
  module.stages.clear();
  int next_layer = 0;
  for (size_t index = 0; index < counts.size(); ++index) {
    const bool last = index + 1 == counts.size();
    Stage stage{.first_layer = next_layer, .layers = static_cast<int>(counts[index])};
    next_layer += stage.layers;
    Renaming renaming(module.tensors);
    if (last && index > 0 && spec.model.tie_embeddings) CopyTiedEmbedding(module, renaming);
    const int first = index == 0 ? kEmbeddingLayer : stage.first_layer;
    const int end = last ? next_layer + 1 : next_layer;
    stage.training = Cut(whole.training.code, first, end, renaming, module.tensors);
    if (module.Evaluates())
      stage.evaluation = Cut(whole.evaluation.code, first, end, renaming, module.tensors);
    module.stages.push_back(std::move(stage));
  }
}

}  // namespace mplan
