// What an op's definition may look at, and the words in which it states its checks and its kernel support.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <initializer_list>
#include <string>
#include <string_view>

#include "schema/tensor.h"

namespace mplan::definitions {

// Sizes are doubles, because products of a damaged plan's numbers could wrap as integers.
struct Dims {
  pb::DType dtype = pb::U8;
  double rows = 0;
  double cols = 0;

  double elements() const { return rows * cols; }
  bool operator==(const Dims&) const = default;
};

inline bool Divides(double divisor, double value) { return divisor > 0 && std::fmod(value, divisor) == 0; }

// One op in its program. Every operand's index is in range.
class Context {
 public:
  // `accumulates` says that SUM operands are added to.
  Context(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, bool accumulates = false)
      : plan_(plan), program_(program), op_(op), accumulates_(accumulates) {}

  const pb::Plan& plan() const { return plan_; }
  const pb::Program& program() const { return program_; }
  const pb::Op& op() const { return op_; }
  bool accumulates() const { return accumulates_; }

  const pb::Tensor& tensor(TensorId id) const { return program_.tensors(static_cast<int>(id)); }
  // An absent operand has no rows.
  Dims operator[](TensorId id) const;
  double Members(pb::Axis axis) const;
  double MicroBatchTokens() const;

  // Of the rows in use (or a transpose's columns), which for a rank's experts are those that the plan expects
  // of the busiest.
  double UsedRows(TensorId id) const;
  double Bytes(TensorId id) const;
  // Of a value with a row for each token, those that `sorted` has no row for are left alone.
  double BytesOfIdleTokens(TensorId tokens, TensorId sorted) const;
  // Each operand once, and twice if it is both read and written. Scratch memory does not count.
  double OperandBytes(TensorId except = kNoTensor) const;

  // These hold for every member and slot. An absent operand is aligned.
  bool AreAligned(std::initializer_list<TensorId> ids) const;

  // What most reference kernels allocate: fp32 copies of their operands, temporaries and the allocator's
  // slack.
  double Fp32WorkingBytes() const;

 private:
  // What a tensor's address may gain from one member or slot to another, with these bits set.
  uint64_t Movement(const pb::Tensor& tensor) const;
  uint64_t Start(const pb::Tensor& tensor) const;

  const pb::Plan& plan_;
  const pb::Program& program_;
  const pb::Op& op_;
  bool accumulates_;
};

// Each check throws an Error that names the op, and passes an absent operand unless it says otherwise.
class Checker : public Context {
 public:
  using Context::Context;

  // `fault` continues "op `name` ".
  [[noreturn]] void Refuse(std::string_view fault) const;
  // `rule` says what must hold.
  void Require(bool holds, std::string_view rule) const;
  [[noreturn]] void RefuseOperand(TensorId id, std::string_view wanted) const;

  void Is(TensorId id, const Dims& wanted) const;
  // These check only the type, and return what the operand is.
  Dims Typed(TensorId id, pb::DType dtype) const;
  Dims Float(TensorId id) const;

  void IsScalar(TensorId id) const { Is(id, {pb::F32, 1, 1}); }
  void IsStepState(TensorId id) const;
  void IsFp8Scale(TensorId id) const;
  // Dropout needs the global position of each of the rows.
  void DropoutFits(const pb::Dropout& dropout, TensorId global_positions, double rows) const;
};

// Empty if the condition holds, and otherwise the reason for a fallback.
template <typename... Args>
std::string Unless(bool holds, fmt::format_string<Args...> reason, Args&&... args) {
  return holds ? std::string() : fmt::format(reason, std::forward<Args>(args)...);
}

std::string FirstReason(std::initializer_list<std::string> reasons);

struct FlavourWord {
  FlavourWord(bool condition, std::string_view text) : applies(condition), word(text) {}
  FlavourWord(TensorId operand, std::string_view text) : applies(operand != kNoTensor), word(text) {}

  bool applies;
  std::string_view word;
};

// The words that apply, joined by "+", or "plain".
std::string Flavour(std::initializer_list<FlavourWord> words);

// Of an op on rows that are sorted by expert.
double Groups(const auto& op, const Context& c) { return c[op.offsets()].cols - 1; }

}  // namespace mplan::definitions
