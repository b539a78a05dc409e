// A small hand-made plan: some ops, their tensors and what the arena holds before they run.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <map>
#include <random>
#include <set>
#include <span>
#include <vector>

#include "runtime/kernels/binding.h"
#include "runtime/kernels/step_state.h"

namespace mplan {

// The contents of an arena.
using Image = std::vector<std::byte>;

struct Shape {
  int64_t rows = 0;
  int64_t cols = 0;
};

// For the builders in each family's cases.h, which add an op with random inputs and poisoned outputs.
struct Options {
  bool in_place = false;
  bool addend = false;  // Or a residual.
  bool bias = false;
  float dropout = 0;
  bool layer_norm = false;  // With a bias.
};

// Every byte that no tensor fills, between tensors too, is poison: a NaN in each type.
class Case {
 public:
  explicit Case(pb::DType type);

  // Makes this rank one of `members` on an axis. All axes of a case have the same size.
  void Join(pb::Axis axis, int member, int members);
  pb::Op& AddOp();

  TensorId Poisoned(pb::DType type, Shape shape);
  TensorId Normal(pb::DType type, Shape shape, float mean = 0, float deviation = 1);
  TensorId Poisoned(Shape shape) { return Poisoned(dtype, shape); }
  TensorId Normal(Shape shape) { return Normal(dtype, shape); }
  // For a SUM operand: random if the case accumulates.
  TensorId Total(pb::DType type, Shape shape) {
    return accumulate ? Normal(type, shape) : Poisoned(type, shape);
  }
  TensorId Workspace(int64_t bytes);
  TensorId State(const StepState& state);
  // A column of I32 or I64 values from [0, bound).
  TensorId Ids(pb::DType type, int64_t rows, int64_t bound);

  // Some columns of another tensor.
  TensorId Columns(TensorId id, int64_t first, int64_t count);
  Shape ShapeOf(TensorId id) const;

  // The last op may leave the last rows of its outputs poisoned.
  void AllowSpareRows();

  // The numbers below `count`, in a random order.
  std::vector<int64_t> Shuffled(int64_t count);

  void Set(TensorId id, int64_t row, int64_t col, double value);
  void PoisonRows(TensorId id, int64_t first, int64_t count);
  // Row after row, without gaps. Not for U8.
  std::vector<float> Values(const Image& contents, TensorId id) const;
  std::span<const std::byte> RowBytes(const Image& contents, TensorId id, int64_t row) const;

  template <typename T>
  T First(const Image& contents, TensorId id) const {
    T value;
    std::memcpy(&value, RowBytes(contents, id, 0).data(), sizeof value);
    return value;
  }

  pb::Program& program() { return *plan.mutable_programs(0); }
  const pb::Tensor& tensor(TensorId id) const { return plan.programs(0).tensors(static_cast<int>(id)); }
  const auto& ops() const { return plan.programs(0).blocks(0).ops(); }
  Rank rank() const { return {plan, rank_}; }
  std::mt19937_64& random() { return random_; }

  pb::DType dtype;  // Of activations and weights.
  pb::Plan plan;
  Image image;
  bool accumulate = false;
  std::set<std::string> with_spare_rows;
  std::map<TensorId, TensorId>
      weights_of_remainders;  // Each pair is compared as the fp32 values that it makes.
  // If set, it binds each op in the place of the device, to force one of several kernels.
  std::function<Kernel(const pb::Op&, const Binding&)> bind;
  int64_t skew = 0;  // Later tensors start this many elements past an aligned address.
  int64_t gap = 0;   // Later tensors have this many elements between their rows.

 private:
  TensorId Place(pb::DType type, Shape shape, int64_t skipped, int64_t stride);
  int64_t Offset(TensorId id, int64_t row) const;

  int rank_ = 0;
  std::mt19937_64 random_{1};
};

}  // namespace mplan
