// The functions through which other code reads the definitions.

#include "schema/ops/definition.h"

#include <algorithm>
#include <array>
#include <utility>

#include "schema/measurement.h"
#include "schema/operands.h"
#include "schema/ops/check.h"
#include "schema/rank.h"

namespace mplan {

using definitions::Context;
using definitions::VisitDefinition;

definitions::Sizes definitions::SizesOfFirstOperand(const Context& c, const OpWork& work) {
  const TensorId first = GetOperand(c.op(), OperandFields(c.op()).front().descriptor);
  return {.rows = c.UsedRows(first), .cols = c[first].cols, .bytes = work.bytes};
}

const Traits& TraitsOf(const pb::Op& op) {
  return VisitDefinition(
      op, [](const auto& definition, const auto&) -> const Traits& { return definition.traits; });
}

pb::Axis AxisOf(const pb::Op& op) {
  switch (TraitsOf(op).execution) {
    case Execution::kCollective: return op.collective().axis();
    case Execution::kTransfer: return pb::PIPELINE;
    case Execution::kExpertAllToAll: return pb::EXPERT_GROUP;
    case Execution::kKernel:
    case Execution::kFetch:
    case Execution::kDeliver:
    case Execution::kCompilerOnly: break;
  }
  return pb::AXIS_NONE;
}

std::vector<RoutedOperand> RoutedOperands(const pb::Op& op) {
  std::vector<RoutedOperand> routed = VisitDefinition(
      op, [](const auto& definition, const auto& details) { return definition.routed(details); });
  std::erase_if(routed, [](const RoutedOperand& operand) { return operand.tensor == kNoTensor; });
  return routed;
}

void CheckOp(const pb::Plan& plan, const pb::Program& program, const pb::Op& op) {
  const definitions::Checker checker(plan, program, op);
  if (TraitsOf(op).execution == Execution::kCompilerOnly)
    checker.Refuse(fmt::format("is a {}, which only the compiler knows", KindName(op)));
  // Our own draw their tiles from one counter, so no two may run at once.
  if (IsGemm(TraitsOf(op).cost) && op.stream() != 0) checker.Refuse("is a GEMM outside the main stream");
  for (const OperandField& field : OperandFields(op)) {
    const TensorId id = GetOperand(op, field.descriptor);
    if (id == kNoTensor && field.may_omit) continue;
    if (id == kNoTensor || std::cmp_greater_equal(id, program.tensors_size()))
      checker.Refuse(fmt::format("has no tensor for `{}`", field.descriptor->name()));
    const pb::Tensor& tensor = checker.tensor(id);
    if (!field.strided && tensor.rows() > 1 && tensor.stride() != tensor.cols())
      checker.RefuseOperand(id, "contiguous");
  }
  VisitDefinition(
      op, [&checker](const auto& definition, const auto& details) { definition.check(details, checker); });
}

double BusiestExpertRows(const pb::Plan& plan) {
  const pb::Training& training = plan.training();
  const double pairs =
      static_cast<double>(training.micro_batch()) * training.seq_length() * training.routing().top_k();
  return pairs / GroupSize(plan, pb::CONTEXT) / GroupSize(plan, pb::TENSOR) *
         GroupSize(plan, pb::EXPERT_TENSOR) *
         std::clamp<double>(training.routing().imbalance(), 1, GroupSize(plan, pb::EXPERT));
}

OpWork WorkOf(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, bool accumulates) {
  const Context context(plan, program, op, accumulates);
  return VisitDefinition(op, [&context](const auto& definition, const auto& details) {
    return definition.work(details, context);
  });
}

KernelShape ShapeOf(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, bool accumulates) {
  const Context context(plan, program, op, accumulates);
  const OpWork work = WorkOf(plan, program, op, accumulates);
  const definitions::Sizes sizes = VisitDefinition(op, [&](const auto& definition, const auto& details) {
    return definition.sizes(details, context, work);
  });
  const std::string_view name = VisitDefinition(
      op, [](const auto& definition, const auto&) -> std::string_view { return definition.profile_name; });
  const pb::DType computed = plan.training().dtype() == pb::F32 ? pb::F32 : pb::BF16;
  return {.op = std::string(name),
          .type = work.in_fp8 ? pb::E4M3 : computed,
          .groups = sizes.groups,
          .rows = sizes.rows,
          .cols = sizes.cols,
          .depth = sizes.depth,
          .bytes = sizes.bytes,
          .cost = TraitsOf(op).cost};
}

std::string FlavourOf(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, bool accumulates) {
  const Context context(plan, program, op, accumulates);
  return VisitDefinition(op, [&context](const auto& definition, const auto& details) {
    return definition.flavour(details, context);
  });
}

std::optional<CostClass> CostClassOfProfileName(std::string_view name) {
  using Entry = std::pair<std::string_view, CostClass>;
#define MPLAN_ENTRY(Type, field) \
  Entry(definitions::k##Type##Op.profile_name, definitions::k##Type##Op.traits.cost),
  static const std::array kEntries = {MPLAN_FOR_EACH_OP(MPLAN_ENTRY)};
#undef MPLAN_ENTRY
  const auto* const found = std::ranges::find(kEntries, name, &Entry::first);
  return found != kEntries.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace mplan
