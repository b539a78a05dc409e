#include "runtime/selftest/kernels/case.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <numeric>

#include "schema/workspace.h"
#include "support/units.h"

namespace mplan {
namespace {

// Large tensors repeat their values with a prime period, which no row length or tile shares.
constexpr int64_t kPeriod = 200'003;

// Calls body(a value of the type).
void WithValueType(pb::DType type, const auto& body) {
  switch (type) {
    case pb::F32: return body(float{});
    case pb::BF16: return body(__nv_bfloat16{});
    case pb::F16: return body(__half{});
    case pb::E4M3: return body(__nv_fp8_e4m3{});
    case pb::E5M2: return body(__nv_fp8_e5m2{});
    case pb::I16: return body(int16_t{});
    case pb::I32: return body(int32_t{});
    case pb::I64: return body(int64_t{});
    default: return body(uint8_t{});
  }
}

void Encode(pb::DType type, double value, std::byte* out) {
  WithValueType(type, [&]<typename T>(T /*zero*/) {
    const auto typed = static_cast<T>(value);
    std::memcpy(out, &typed, sizeof typed);
  });
}

}  // namespace

Case::Case(pb::DType type) : dtype(type) {
  plan.mutable_placement()->add_programs(0);
  plan.add_programs()->add_blocks();
  program().add_tensors();
  plan.mutable_training()->set_seq_length(4);
}

void Case::Join(pb::Axis axis, int member, int members) {
  pb::Placement& placement = *plan.mutable_placement();
  placement.mutable_programs()->Resize(members, 0);
  pb::GroupFamily& family = *placement.add_families();
  family.set_axis(axis);
  family.set_size(members);
  for (int rank = 0; rank < members; ++rank) family.add_ranks(rank);
  rank_ = member;
}

pb::Op& Case::AddOp() {
  pb::Op& op = *program().mutable_blocks(0)->add_ops();
  op.set_name("op" + std::to_string(ops().size()));
  return op;
}

TensorId Case::Place(pb::DType type, Shape shape, int64_t skipped, int64_t stride) {
  pb::Tensor& added = *program().add_tensors();
  added.set_buffer(program().buffers_size());
  added.set_offset(skipped * ElementBytes(type));
  added.set_dtype(type);
  added.set_rows(shape.rows);
  added.set_cols(shape.cols);
  added.set_stride(stride);
  pb::Buffer& buffer = *program().add_buffers();
  buffer.set_offset(image.size());
  buffer.set_bytes(added.offset() + SpanBytes(added));
  image.resize(
      image.size() + RoundUp(static_cast<int64_t>(buffer.bytes()), kBufferAlignment) + kBufferAlignment,
      std::byte{0xFF});
  return program().tensors_size() - 1;
}

TensorId Case::Poisoned(pb::DType type, Shape shape) { return Place(type, shape, skew, shape.cols + gap); }

TensorId Case::Workspace(int64_t bytes) { return Place(pb::U8, {1, bytes}, 0, bytes); }

TensorId Case::State(const StepState& state) {
  const TensorId id = Workspace(kStepStateBytes);
  std::memcpy(&image[Offset(id, 0)], &state, sizeof state);
  return id;
}

TensorId Case::Normal(pb::DType type, Shape shape, float mean, float deviation) {
  const TensorId id = Poisoned(type, shape);
  const int64_t size = ElementBytes(type);
  const int64_t period = std::min(shape.rows * shape.cols, kPeriod);
  Image pool(period * size);
  std::normal_distribution<float> normal(mean, deviation);
  for (int64_t i = 0; i < period; ++i) Encode(type, normal(random_), &pool[i * size]);
  for (int64_t done = 0; done < shape.rows * shape.cols;) {
    const int64_t count = std::min(period - done % period, shape.cols - done % shape.cols);
    std::memcpy(&image[Offset(id, done / shape.cols) + done % shape.cols * size], &pool[done % period * size],
                count * size);
    done += count;
  }
  return id;
}

TensorId Case::Ids(pb::DType type, int64_t rows, int64_t bound) {
  const TensorId id = Poisoned(type, {rows, 1});
  for (int64_t row = 0; row < rows; ++row) Set(id, row, 0, static_cast<double>(random_() % bound));
  return id;
}

TensorId Case::Columns(TensorId id, int64_t first, int64_t count) {
  pb::Tensor view = tensor(id);
  view.set_offset(view.offset() + first * ElementBytes(view.dtype()));
  view.set_cols(count);
  *program().add_tensors() = std::move(view);
  return program().tensors_size() - 1;
}

void Case::AllowSpareRows() { with_spare_rows.insert(ops().rbegin()->name()); }

Shape Case::ShapeOf(TensorId id) const {
  return {static_cast<int64_t>(tensor(id).rows()), static_cast<int64_t>(tensor(id).cols())};
}

std::vector<int64_t> Case::Shuffled(int64_t count) {
  std::vector<int64_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  std::ranges::shuffle(values, random_);
  return values;
}

int64_t Case::Offset(TensorId id, int64_t row) const {
  return ArenaOffset(plan.programs(0), tensor(id), 0, 0) +
         row * static_cast<int64_t>(tensor(id).stride()) * ElementBytes(tensor(id).dtype());
}

void Case::Set(TensorId id, int64_t row, int64_t col, double value) {
  Encode(tensor(id).dtype(), value, &image[Offset(id, row) + col * ElementBytes(tensor(id).dtype())]);
}

void Case::PoisonRows(TensorId id, int64_t first, int64_t count) {
  std::fill(image.begin() + Offset(id, first), image.begin() + Offset(id, first + count), std::byte{0xFF});
}

std::span<const std::byte> Case::RowBytes(const Image& contents, TensorId id, int64_t row) const {
  return std::span(contents).subspan(Offset(id, row), tensor(id).cols() * ElementBytes(tensor(id).dtype()));
}

std::vector<float> Case::Values(const Image& contents, TensorId id) const {
  std::vector<float> values(Elements(tensor(id)));
  const auto cols = static_cast<int64_t>(tensor(id).cols());
  WithValueType(tensor(id).dtype(), [&]<typename T>(T /*zero*/) {
    for (int64_t row = 0; row * cols < std::ssize(values); ++row) {
      const auto* from = reinterpret_cast<const T*>(RowBytes(contents, id, row).data());
      std::transform(from, from + cols, &values[row * cols],
                     [](T value) { return static_cast<float>(value); });
    }
  });
  return values;
}

}  // namespace mplan
