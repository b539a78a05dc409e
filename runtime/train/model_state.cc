#include "runtime/train/model_state.h"

#include <algorithm>
#include <bit>

#include "runtime/checkpoint/floats.h"
#include "runtime/kernels/split_master.h"
#include "schema/segments.h"
#include "schema/state.h"

namespace mplan {
namespace {

constexpr int64_t kStagedElements = int64_t{1} << 22;

// A box that lies contiguously in a rank's shard of a bucket.
struct HeldBox {
  const pb::Parameter* parameter = nullptr;
  Box box;
  int64_t offset = 0;
};

// Elements [begin, end) of the shard, in boxes of at most `largest` elements.
std::vector<HeldBox> HeldBoxes(const Rank& rank, const pb::Bucket& bucket, int64_t begin, int64_t end,
                               int64_t largest) {
  std::vector<HeldBox> boxes;
  for (const Segment& segment : Segments(rank, bucket, /*shard_only=*/true)) {
    const int64_t stop = std::min(end, segment.offset + segment.count);
    for (int64_t offset = std::max(begin, segment.offset); offset < stop;
         offset += boxes.back().box.elements()) {
      const int64_t index = segment.first + offset - segment.offset;
      const int64_t col = index % segment.box_cols;
      const int64_t room = std::min(stop - offset, largest);
      const int64_t cols = std::min(room, segment.box_cols - col);
      boxes.push_back({.parameter = &rank.plan().parameters(segment.parameter),
                       .box = {.row = segment.box_row + index / segment.box_cols,
                               .col = segment.box_col + col,
                               .rows = cols == segment.box_cols ? room / cols : 1,
                               .cols = cols},
                       .offset = offset});
    }
  }
  return boxes;
}

// kNoTensor if the bucket's optimizer has no such state.
TensorId TensorOf(const pb::Bucket& bucket, std::string_view role) {
  if (role == kWeightsRole) return bucket.master();
  for (const pb::State& state : bucket.state()) {
    if (state.name() == role) return state.tensor();
  }
  return kNoTensor;
}

// As an update rounds.
void NarrowAsKept(std::span<const float> values, pb::DType dtype, std::byte* out) {
  if (dtype != pb::BF16 && dtype != pb::I16) return Narrow(values, dtype, out);
  std::ranges::transform(values, reinterpret_cast<uint16_t*>(out), [dtype](float value) {
    const SplitMaster split = Split(value);
    return static_cast<uint16_t>(dtype == pb::I16 ? split.remainder
                                                  : std::bit_cast<uint32_t>(split.weight) >> 16);
  });
}

}  // namespace

View ShareOfWeights(const Rank& rank, const Executor& executor, const pb::Bucket& bucket) {
  View share = executor[bucket.weights()];
  share.stride = share.cols = executor[bucket.master()].elements();
  share.data += rank.Coordinate(ShareAxis(rank.program(), bucket)) * share.bytes();
  return share;
}

void JoinMasters(const std::byte* weights, const std::byte* remainders, std::span<float> out) {
  Widen(weights, pb::BF16, out);
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = Join(out[i], reinterpret_cast<const int16_t*>(remainders)[i]);
}

std::vector<std::string_view> RolesOf(const pb::Program& program) {
  std::vector<std::string_view> roles = {kWeightsRole};
  for (const pb::Bucket& bucket : program.buckets()) {
    for (const pb::State& state : bucket.state()) {
      if (std::ranges::count(roles, state.name()) == 0) roles.emplace_back(state.name());
    }
  }
  return roles;
}

Snapshot::Snapshot(const Rank& rank, Device& device, const Executor& executor) : device_(device) {
  for (const std::string_view role : RolesOf(rank.program())) {
    for (const pb::Bucket& bucket : rank.program().buckets()) {
      const View shard = executor[TensorOf(bucket, role)];
      if (!shard) continue;
      const auto [begin, end] = SavedRange(rank, bucket);
      for (const HeldBox& held : HeldBoxes(rank, bucket, begin, end, end - begin)) {
        tensors_.push_back({.name = StoredName(role, held.parameter->name(), held.box),
                            .dtype = FloatTypeName(SavedType(shard.dtype)),
                            .shape = {held.box.rows, held.box.cols}});
        const int64_t size = ElementBytes(shard.dtype);
        const auto part = [&](View flat) {
          return std::span(flat.data + held.offset * size, held.box.elements() * size);
        };
        Source& source = sources_.emplace_back(Source{.data = part(shard)});
        if (shard.dtype == pb::I16) source.weights = part(ShareOfWeights(rank, executor, bucket));
        bytes_ += std::ssize(source.data) + std::ssize(source.weights);
      }
    }
  }
  memory_ = device.AllocateHost(std::max<int64_t>(bytes_, 1));
}

void Snapshot::EnqueueCopies() const {
  std::byte* next = memory_;
  for (const Source& source : sources_) {
    for (const std::span<const std::byte> part : {source.data, source.weights}) {
      if (!part.empty()) device_.Copy(next, part.data(), std::ssize(part));
      next += part.size();
    }
  }
}

void Snapshot::Write(const std::filesystem::path& file) const {
  SafetensorsWriter writer(file, tensors_, SafetensorsWriter::Checksums::kWith);
  std::vector<float> joined(kStagedElements);
  const std::byte* next = memory_;
  for (const auto& [data, weights] : sources_) {
    if (weights.empty()) writer.Append({next, data.size()});
    for (size_t done = 0; done < weights.size(); done += joined.size() * sizeof(int16_t)) {
      const auto piece =
          std::span(joined).first(std::min(joined.size(), (weights.size() - done) / sizeof(int16_t)));
      JoinMasters(next + data.size() + done, next + done, piece);
      writer.Append(std::as_bytes(piece));
    }
    next += data.size() + weights.size();
  }
  writer.Finish();
}

StateLoader::StateLoader(const Rank& rank, Device& device, const Executor& executor)
    : rank_(rank),
      device_(device),
      executor_(executor),
      values_(kStagedElements),
      narrowed_(device.AllocateHost(kStagedElements * sizeof(float))) {}

void StateLoader::Upload(std::span<const float> values, View flat, int64_t offset) const {
  const int64_t size = ElementBytes(flat.dtype);
  NarrowAsKept(values, flat.dtype, narrowed_);
  device_.Copy(flat.data + offset * size, narrowed_, std::ssize(values) * size);
  device_.Synchronize();
}

// Of the weights that the kernels read, a rank sets only its own shard, as an update does.
void StateLoader::Load(std::string_view role, const Shapes& stored, const ReadBox& read) const {
  for (const pb::Bucket& bucket : rank_.program().buckets()) {
    const View shard = executor_[TensorOf(bucket, role)];
    if (!shard) continue;
    const View weights = ShareOfWeights(rank_, executor_, bucket);
    for (const HeldBox& held : HeldBoxes(rank_, bucket, 0, shard.elements(), kStagedElements)) {
      if (!stored.contains(held.parameter->name())) continue;
      const std::span<float> values = std::span(values_).first(held.box.elements());
      read(held.parameter->name(), held.box, values);
      Upload(values, shard, held.offset);
      if (role == kWeightsRole && weights.dtype != shard.dtype) Upload(values, weights, held.offset);
    }
  }
}

}  // namespace mplan
