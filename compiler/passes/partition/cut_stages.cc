// A stage is a run of layers. Whatever is live at its end crosses to the next, and a weight that two ranks'
// stages read has a copy on each.

#include <algorithm>
#include <map>
#include <stdexcept>
#include <unordered_map>

#include "compiler/ir/renaming.h"
#include "compiler/ir/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/pipeline/stage_layers.h"

namespace mplan {
namespace {

// The first and the last layer that touch a tensor.
struct Span {
  int first = 0;
  int last = 0;
};

using Spans = std::map<TensorId, Span>;

Spans SpansOf(const Tensors& tensors, const Graph& graph) {
  std::unordered_map<TensorId, Span> spans;
  const auto touch = [&](TensorId id, int layer) {
    Span& span = spans.try_emplace(tensors.Whole(id), Span{layer, layer}).first->second;
    span.last = std::max(span.last, layer);
  };
  for (const Instruction& instruction : graph.code) {
    for (const Operand& operand : Operands(instruction.op)) touch(operand.tensor, instruction.layer);
  }
  for (const Label& label : graph.labels) touch(label.value, label.layer);
  std::erase_if(spans, [](const auto& entry) {
    return entry.second.first == entry.second.last || entry.second.first == kBatchLayer;
  });
  return {spans.begin(), spans.end()};
}

// Cuts the model's training or its evaluation.
class Cutter {
 public:
  Cutter(Tensors& tensors, Graph whole)
      : tensors_(tensors), whole_(std::move(whole)), spans_(SpansOf(tensors, whole_)) {}

  const Spans& spans() const { return spans_; }

  // The layers from `first` to `last`, which no earlier call has taken. `renaming` has the stage's own
  // weights.
  Graph Cut(int first, int last, Renaming renaming) {
    Graph graph;
    const auto in_stage = [&](int layer) { return layer >= first && layer <= last; };
    for (const TensorId value : LiveBefore(first)) graph.inputs.push_back({.value = renaming.Replace(value)});
    for (Instruction& instruction : whole_.code) {
      if (instruction.layer == kBatchLayer) renaming.ReplaceResults(graph.code.emplace_back(instruction).op);
      if (in_stage(instruction.layer)) graph.code.push_back(std::move(instruction));
    }
    for (const Loss& loss : whole_.losses) {
      if (in_stage(loss.layer)) graph.losses.push_back(loss);
    }
    for (Instruction& instruction : graph.code) renaming.Apply(instruction.op);
    for (const Label& label : whole_.labels) {
      if (in_stage(label.layer)) graph.labels.emplace_back(label).value = renaming.Apply(label.value);
    }
    if (last != kHeadLayer) {
      for (const TensorId value : LiveBefore(last + 1))
        graph.outputs.push_back({.value = renaming.Apply(value)});
    }
    RemoveDeadCode(tensors_, graph);
    return graph;
  }

 private:
  std::vector<TensorId> LiveBefore(int layer) const {
    std::vector<TensorId> live;
    for (const auto& [id, span] : spans_) {
      if (span.first < layer && span.last >= layer && !tensors_.Lasts(id)) live.push_back(id);
    }
    return live;
  }

  Tensors& tensors_;
  Graph whole_;
  Spans spans_;  // Of the tensors that several layers touch.
};

// The copies start equal and get the same updates. Only the first and the last stage have a group for that.
void CopySharedWeights(Module& module, const Spans& spans, int first_layer, Renaming& stage) {
  for (size_t index = 0, count = module.weights.size(); index < count; ++index) {
    const auto found = spans.find(module.weights[index].value);
    if (found == spans.end() || found->second.first >= first_layer || found->second.last < first_layer)
      continue;
    if (found->second.first != kEmbeddingLayer || found->second.last != kHeadLayer)
      throw std::logic_error("only the embedding and the head may share " +
                             module.tensors.buffer(found->first).name());
    module.weights[index].on_two_stages = true;
    Weight copy = module.weights[index];
    copy.value = stage.Replace(copy.value);
    copy.gradient = module.tensors.NewLike(copy.gradient);
    module.weights.push_back(copy);
  }
}

}  // namespace

void CutStages(Module& module) {
  const ParallelSpec& parallel = module.spec.parallel;
  if (parallel.pipeline * parallel.virtual_stages == 1) return;
  const std::vector<int64_t> counts =
      !parallel.stage_layers.empty()
          ? parallel.stage_layers
          : BalancedLayers(module.flops, parallel.pipeline * parallel.virtual_stages);
  Cutter training(module.tensors, std::move(module.stages.front().training));
  Cutter evaluation(module.tensors, std::move(module.stages.front().evaluation));
  module.stages.clear();
  int next_layer = 0;
  for (size_t index = 0; index < counts.size(); ++index) {
    const bool is_last = index + 1 == counts.size();
    Stage stage{.first_layer = next_layer, .layers = static_cast<int>(counts[index])};
    next_layer += stage.layers;
    Renaming renaming(module.tensors);
    if (is_last && parallel.RankOf(static_cast<int64_t>(index)) != 0)
      CopySharedWeights(module, training.spans(), stage.first_layer, renaming);
    const int first = index == 0 ? kEmbeddingLayer : stage.first_layer;
    const int last = is_last ? kHeadLayer : next_layer - 1;
    stage.training = training.Cut(first, last, renaming);
    stage.evaluation = evaluation.Cut(first, last, renaming);
    module.stages.push_back(std::move(stage));
  }
}

}  // namespace mplan
