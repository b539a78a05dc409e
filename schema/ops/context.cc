#include "schema/ops/context.h"

#include <algorithm>
#include <optional>

#include "schema/kernel_limits.h"
#include "schema/operands.h"
#include "schema/ops/traits.h"
#include "schema/rank.h"
#include "schema/work.h"
#include "schema/workspace.h"
#include "support/error.h"

namespace mplan::definitions {
namespace {

// One for the copy, one for temporaries and one for slack.
constexpr double kFp32Copies = 3;

std::string Describe(const Dims& dims) {
  return fmt::format("{} [{}, {}]", DTypeName(dims.dtype), dims.rows, dims.cols);
}

std::optional<RoutedOperand> AsRouted(const pb::Op& op, TensorId id) {
  for (const RoutedOperand& routed : RoutedOperands(op)) {
    if (routed.tensor == id) return routed;
  }
  return std::nullopt;
}

}  // namespace

Dims Context::operator[](TensorId id) const {
  if (id == kNoTensor) return {};
  const pb::Tensor& found = tensor(id);
  return {found.dtype(), static_cast<double>(found.rows()), static_cast<double>(found.cols())};
}

double Context::Members(pb::Axis axis) const { return GroupSize(plan_, axis); }

double Context::MicroBatchTokens() const {
  return static_cast<double>(plan_.training().micro_batch()) * plan_.training().seq_length();
}

double Context::UsedRows(TensorId id) const {
  const std::optional<RoutedOperand> routed = AsRouted(op_, id);
  const Dims dims = (*this)[id];
  return routed ? std::min(routed->is_transposed ? dims.cols : dims.rows, BusiestExpertRows(plan_))
                : dims.rows;
}

double Context::Bytes(TensorId id) const {
  const std::optional<RoutedOperand> routed = AsRouted(op_, id);
  const Dims dims = (*this)[id];
  return UsedRows(id) * (routed && routed->is_transposed ? dims.rows : dims.cols) *
         static_cast<double>(ElementBytes(dims.dtype));
}

double Context::BytesOfIdleTokens(TensorId tokens, TensorId sorted) const {
  return sorted != kNoTensor ? Bytes(tokens) * std::max(0.0, 1 - UsedRows(sorted) / (*this)[tokens].rows) : 0;
}

double Context::OperandBytes(TensorId except) const {
  double bytes = 0;
  for (const Operand& operand : Operands(op_)) {
    const pb::Use use = operand.field->use;
    if (use == pb::SCRATCH || operand.tensor == except) continue;
    bytes += Bytes(operand.tensor) * (use == pb::UPDATE || (use == pb::SUM && accumulates_) ? 2 : 1);
  }
  return bytes;
}

uint64_t Context::Movement(const pb::Tensor& tensor) const {
  const bool in_slots = program_.buffers(static_cast<int>(tensor.buffer())).lifetime() == pb::Buffer::SLOT &&
                        program_.slots() > 1;
  const bool shifts = tensor.shift_bytes() != 0 && Members(tensor.shift_axis()) > 1;
  return (in_slots ? program_.slot_bytes() : 0) | (shifts ? tensor.shift_bytes() : 0);
}

uint64_t Context::Start(const pb::Tensor& tensor) const {
  return ArenaOffset(program_, tensor, /*slot=*/0, /*coordinate=*/0);
}

bool Context::AreAligned(std::initializer_list<TensorId> ids) const {
  return std::ranges::all_of(ids, [this](TensorId id) {
    return id == kNoTensor || (Start(tensor(id)) | Movement(tensor(id))) % gpu::kOperandAlignment == 0;
  });
}

double Context::Fp32WorkingBytes() const {
  double elements = 0;
  for (const Operand& operand : Operands(op_)) {
    if (operand.field->use != pb::SCRATCH) elements += (*this)[operand.tensor].elements();
  }
  return kFp32Copies * elements * sizeof(float);
}

void Checker::Refuse(std::string_view fault) const {
  throw Error("{} `{}` {}", op().hook() == pb::HOOK_NONE ? "op" : "tap", op().name(), fault);
}

void Checker::Require(bool holds, std::string_view rule) const {
  if (!holds) Refuse(fmt::format("does not fit its tensors: {}", rule));
}

void Checker::RefuseOperand(TensorId id, std::string_view wanted) const {
  std::vector<std::string_view> names;
  for (const Operand& operand : Operands(op())) {
    if (operand.tensor == id) names.push_back(operand.name());
  }
  Refuse(fmt::format("does not fit its tensors: `{}` is {}, and must be {}", fmt::join(names, "` or `"),
                     Describe((*this)[id]), wanted));
}

void Checker::Is(TensorId id, const Dims& wanted) const {
  if (id != kNoTensor && (*this)[id] != wanted) RefuseOperand(id, Describe(wanted));
}

Dims Checker::Typed(TensorId id, pb::DType dtype) const {
  const Dims dims = (*this)[id];
  if (id != kNoTensor && dims.dtype != dtype) RefuseOperand(id, DTypeName(dtype));
  return dims;
}

Dims Checker::Float(TensorId id) const {
  const Dims dims = (*this)[id];
  if (id != kNoTensor && dims.dtype != pb::F32 && dims.dtype != pb::BF16 && dims.dtype != pb::F16)
    RefuseOperand(id, "fp32, bf16 or fp16");
  return dims;
}

void Checker::IsStepState(TensorId id) const {
  if (id != kNoTensor && (Typed(id, pb::U8).elements() < kStepStateBytes || !AreAligned({id})))
    RefuseOperand(id, "an aligned step state");
}

void Checker::IsFp8Scale(TensorId id) const {
  Require(id != kNoTensor, "an FP8 operand must have a scale");
  IsScalar(id);
  if (!AreAligned({id})) RefuseOperand(id, fmt::format("at a multiple of {} bytes", gpu::kOperandAlignment));
}

void Checker::DropoutFits(const pb::Dropout& dropout, TensorId global_positions, double rows) const {
  Require(dropout.probability() >= 0 && dropout.probability() < 1, "a dropout probability must be in [0, 1)");
  Require(dropout.probability() == 0 || global_positions != kNoTensor, "dropout needs `global_positions`");
  Is(global_positions, {pb::I64, rows, 1});
}

std::string FirstReason(std::initializer_list<std::string> reasons) {
  const auto* const found =
      std::ranges::find_if(reasons, [](const std::string& each) { return !each.empty(); });
  return found != reasons.end() ? *found : "";
}

std::string Flavour(std::initializer_list<FlavourWord> words) {
  std::string flavour;
  for (const FlavourWord& next : words) {
    if (next.applies) flavour.append(flavour.empty() ? "" : "+").append(next.word);
  }
  return flavour.empty() ? "plain" : flavour;
}

}  // namespace mplan::definitions
