// No other stage waits for a weight's gradient, so a zero-bubble schedule computes it when it would be idle.
// Its inputs then stay in the slot. They may take only what the backward pass has freed there by then, so a
// slot grows by no more than the layers at work, whatever is recomputed.

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "compiler/ir/uses.h"
#include "compiler/passes/passes.h"
#include "schema/ops/traits.h"

namespace mplan {
namespace {

// A weight's gradient, with the ops that work for it alone.
struct Deferral {
  std::vector<size_t> places;
  std::set<TensorId> inputs;
  double work = 0;  // For each token.
};

class Deferrer {
 public:
  Deferrer(const Tensors& tensors, Stage& stage)
      : tensors_(tensors), stage_(stage), code_(stage.training.code) {
    for (const TensorId exported : Exports(stage.training)) ++readers_[tensors.Whole(exported)];
    for (const Crossing& input : stage.training.inputs) crossings_.insert(input.value);
    for (const Crossing& output : stage.training.outputs) crossings_.insert({output.value, output.gradient});
    std::set<TensorId> of_forward;
    for (size_t place = 0; place < code_.size(); ++place) {
      const bool is_forward = code_[place].phase == Phase::kForward;
      for (const TensorId input : InputsOf(place)) {
        ++readers_[input];
        if (of_forward.contains(input) && !is_forward) last_layers_[input] = code_[place].layer;
      }
      for (const TensorId result : Results(tensors, code_[place].op)) {
        if (is_forward) of_forward.insert(tensors.Whole(result));
        if (!is_forward) makers_[tensors.Whole(result)].push_back(place);
      }
    }
  }

  void Run() && {
    std::map<int, std::vector<Deferral>> by_layer;
    for (size_t place = 0; place < code_.size(); ++place) {
      if (CanWait(code_[place])) by_layer[code_[place].layer].push_back(DeferralOf(place));
    }
    std::map<int, int64_t> freed;
    for (const auto& [kept, layer] : last_layers_) freed[layer] += Bytes(kept);
    for (int layer = stage_.first_layer + stage_.layers; layer-- > stage_.first_layer;) {
      room_ += freed[layer];
      Choose(std::move(by_layer[layer]));
    }
    std::ranges::stable_partition(code_,
                                  [](const Instruction& next) { return next.phase != Phase::kWeights; });
  }

 private:
  std::set<TensorId> InputsOf(size_t place) const {
    std::set<TensorId> inputs;
    for (const Operand& operand : Operands(code_[place].op)) {
      if (operand.reads && !tensors_.Lasts(operand.tensor)) inputs.insert(tensors_.Whole(operand.tensor));
    }
    return inputs;
  }

  // What crosses between stages has its place in the slot anyway.
  int64_t Bytes(TensorId id) const {
    return crossings_.contains(id) || held_.contains(id) ? 0
                                                         : static_cast<int64_t>(tensors_.buffer(id).bytes());
  }
  int64_t Bytes(const std::set<TensorId>& ids) const {
    int64_t bytes = 0;
    for (const TensorId id : ids) bytes += Bytes(id);
    return bytes;
  }

  // Dispatched rows have room for the worst routing, which all layers share.
  bool CanWait(const Instruction& instruction) const {
    const auto is_dispatched = [this](const Operand& operand) {
      return tensors_.TypeOf(operand.tensor).dispatched;
    };
    return stage_.HasLayer(instruction.layer) && IsGemm(TraitsOf(instruction.op).cost) &&
           MakesWeightGradient(tensors_, instruction.op) && Results(tensors_, instruction.op).empty() &&
           std::ranges::none_of(Operands(instruction.op), is_dispatched);
  }

  Deferral DeferralOf(size_t place) const {
    Deferral deferral = {.places = {place}};
    for (const Operand& operand : Operands(code_[place].op)) {
      if (operand.field->use == pb::SUM)
        deferral.work += static_cast<double>(Elements(tensors_.tensor(operand.tensor)));
    }
    for (const TensorId input : InputsOf(place)) Trace(input, deferral);
    return deferral;
  }

  // A gather or a transposition that nothing else needs waits too, if what it reads is no larger.
  void Trace(TensorId input, Deferral& deferral) const {
    const auto maker = makers_.find(input);
    if (maker == makers_.end() || maker->second.size() > 1 || readers_.at(input) > 1 ||
        !(code_[maker->second.front()].op.has_collective() ||
          code_[maker->second.front()].op.has_transpose()) ||
        Bytes(InputsOf(maker->second.front())) > Bytes(input)) {
      deferral.inputs.insert(input);
      return;
    }
    deferral.places.push_back(maker->second.front());
    for (const TensorId earlier : InputsOf(maker->second.front())) Trace(earlier, deferral);
  }

  // The most work for its bytes comes first.
  void Choose(std::vector<Deferral> deferrals) {
    std::ranges::stable_sort(deferrals, {}, [this](const Deferral& deferral) {
      return static_cast<double>(Bytes(deferral.inputs)) / deferral.work;
    });
    for (const Deferral& deferral : deferrals) {
      if (Bytes(deferral.inputs) > room_) continue;
      room_ -= Bytes(deferral.inputs);
      held_.insert(deferral.inputs.begin(), deferral.inputs.end());
      for (const size_t place : deferral.places) code_[place].phase = Phase::kWeights;
    }
  }

  const Tensors& tensors_;
  const Stage& stage_;
  Code& code_;
  Readers readers_;                                           // All that follow are by whole tensor too.
  std::unordered_map<TensorId, std::vector<size_t>> makers_;  // In the backward pass.
  std::map<TensorId, int> last_layers_;  // Of what the forward pass keeps: whose backward pass frees it.
  std::set<TensorId> crossings_;
  std::set<TensorId> held_;
  int64_t room_ = 0;
};

}  // namespace

void DeferWeightGradients(Module& module) {
  if (!module.spec.parallel.DefersWeightGradients()) return;
  for (Stage& stage : module.stages) Deferrer(module.tensors, stage).Run();
}

}  // namespace mplan
