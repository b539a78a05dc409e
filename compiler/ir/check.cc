#include "compiler/ir/check.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_map>

#include "compiler/ir/uses.h"

namespace mplan {
namespace {

class GraphCheck {
 public:
  GraphCheck(const Tensors& tensors, const Graph& graph) : tensors_(tensors), graph_(graph) {}

  void Run() {
    for (const Crossing& input : graph_.inputs) Write(input.value);
    for (const Crossing& output : graph_.outputs) {
      if (output.gradient != kNoTensor) Write(output.gradient);
    }
    Phase phase = Phase::kForward;
    for (const Instruction& instruction : graph_.code) {
      place_ = fmt::format("op `{}`", instruction.op.name());
      if (Order(instruction.phase) < Order(phase)) Fail("comes after a later phase");
      phase = instruction.phase;
      Check(instruction.op);
    }
    place_ = "the stage's end";
    for (const TensorId exported : Exports(graph_)) {
      Read(exported);
      if (IsPartial(exported)) Fail("leaves a partial sum in", exported);
    }
  }

 private:
  static size_t Order(Phase phase) { return std::string_view("FBW").find(static_cast<char>(phase)); }

  [[noreturn]] void Fail(std::string_view problem, TensorId id = kNoTensor) const {
    const std::string name = id != kNoTensor ? fmt::format(" `{}`", tensors_.buffer(id).name()) : "";
    throw std::logic_error(fmt::format("{} {}{}", place_, problem, name));
  }

  bool IsActivation(TensorId id) const { return tensors_.buffer(id).kind() == pb::Buffer::ACTIVATION; }
  bool IsPartial(TensorId id) const {
    return IsActivation(id) && tensors_.ShardingOf(id) == Sharding::Partial(pb::TENSOR);
  }

  void Read(TensorId id) {
    if (IsActivation(id) && !written_.contains(tensors_.Whole(id)))
      Fail("reads what nothing has written:", id);
  }

  // Several ops may each write another part of a value. A rank's own share, which an all-gather in place
  // completes, does not count.
  void Write(TensorId id) {
    if (!IsActivation(id)) return;
    const TensorId whole = tensors_.Whole(id);
    written_[whole] += tensors_.tensor(id).shift_bytes() > 0 ? 0 : Elements(tensors_.tensor(id));
    if (written_[whole] > Elements(tensors_.tensor(whole))) Fail("writes a second time to", id);
  }

  void Check(const pb::Op& op) {
    const std::vector<Operand> operands = Operands(op);
    const std::vector<TensorId> results = Results(tensors_, op);
    const auto is_partial = [this](TensorId id) { return IsPartial(id); };
    const bool takes_sums =
        op.has_collective() || (!results.empty() && std::ranges::all_of(results, is_partial));
    for (const Operand& operand : operands) {
      const pb::Tensor& tensor = tensors_.tensor(operand.tensor);
      if (IsFp8(tensor.dtype()) != (tensors_.TypeOf(operand.tensor).scale != kNoTensor))
        Fail("has an FP8 value without a scale, or another with one:", operand.tensor);
      if (!operand.field->strided && tensor.rows() > 1 && tensor.stride() != tensor.cols())
        Fail("needs contiguous rows in", operand.tensor);
      if (operand.reads) Read(operand.tensor);
      if (operand.reads && IsPartial(operand.tensor) && !takes_sums)
        Fail("takes a partial sum for the whole of", operand.tensor);
    }
    for (const TensorId result : results) Write(result);
  }

  const Tensors& tensors_;
  const Graph& graph_;
  std::string place_ = "the stage's start";
  std::unordered_map<TensorId, int64_t> written_;  // Elements, by whole tensor.
};

}  // namespace

void CheckModule(const Module& module) {
  for (const Stage& stage : module.stages) {
    GraphCheck(module.tensors, stage.training).Run();
    GraphCheck(module.tensors, stage.evaluation).Run();
  }
}

}  // namespace mplan
