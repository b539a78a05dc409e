#include "schema/segments.h"

#include <algorithm>

#include "schema/state.h"
#include "schema/tensor.h"
#include "support/units.h"

namespace mplan {
namespace {

// Of the ranks that hold the same state. On a resume, each of them opens the shards of all these.
constexpr int64_t kMostWriters = 16;

int64_t Copies(const pb::Plan& plan, const pb::Bucket& bucket) {
  int64_t copies = 1;
  for (const int axis : bucket.copied_over()) copies *= GroupSize(plan, static_cast<pb::Axis>(axis));
  return copies;
}

}  // namespace

std::vector<Segment> Segments(const Rank& rank, const pb::Bucket& bucket, bool shard_only) {
  const int64_t length = Elements(rank.program().tensors(static_cast<int>(bucket.weights()))) /
                         (shard_only ? rank.GroupSize(ShareAxis(rank.program(), bucket)) : 1);
  const bool is_shard = shard_only || IsFullySharded(rank.program(), bucket);
  const int64_t start = is_shard ? rank.Coordinate(bucket.shard_axis()) * length : 0;

  std::vector<Segment> segments;
  for (const pb::Piece& piece : bucket.pieces()) {
    const auto parameter =
        static_cast<int>(piece.parameter() + rank.Coordinate(pb::EXPERT) * piece.expert_stride());
    const auto offset = static_cast<int64_t>(piece.offset());
    const auto rows = static_cast<int64_t>(piece.rows());
    const auto cols = static_cast<int64_t>(piece.cols());
    const int64_t row = rank.Coordinate(piece.row_axis()) * rows;
    const int64_t rows_left = static_cast<int64_t>(rank.plan().parameters(parameter).rows()) - row;
    const int64_t begin = std::max(offset, start);
    const int64_t end = std::min(offset + std::min(rows, rows_left) * cols, start + length);
    if (begin >= end) continue;
    segments.push_back({.parameter = parameter,
                        .offset = begin - start,
                        .first = begin - offset,
                        .count = end - begin,
                        .box_row = row,
                        .box_col = rank.Coordinate(piece.col_axis()) * cols,
                        .box_cols = cols});
  }
  return segments;
}

// The writers are spread evenly over the copies, and so over the nodes.
std::pair<int64_t, int64_t> SavedRange(const Rank& rank, const pb::Bucket& bucket) {
  int64_t copy = 0;
  for (const int axis : bucket.copied_over())
    copy = copy * rank.GroupSize(static_cast<pb::Axis>(axis)) + rank.Coordinate(static_cast<pb::Axis>(axis));
  const int64_t copies = Copies(rank.plan(), bucket);
  const int64_t writers = std::min(copies, kMostWriters);
  const int64_t length = Elements(rank.program().tensors(static_cast<int>(bucket.master())));
  const auto start_of = [&](int64_t index) { return length * (index * writers / copies) / writers; };
  return {start_of(copy), start_of(copy + 1)};
}

int64_t CountParameters(const pb::Plan& plan) {
  uint64_t count = 0;
  for (const pb::Parameter& parameter : plan.parameters()) {
    if (!parameter.gradient_free()) count += parameter.rows() * parameter.cols();
  }
  return static_cast<int64_t>(count);
}

void ForEachHeldParameter(
    const pb::Plan& plan,
    const std::function<void(const pb::Parameter&, const pb::Program&, const pb::Bucket&)>& visit) {
  std::vector<bool> seen(plan.parameters_size());
  for (const pb::Program& program : plan.programs()) {
    for (const pb::Bucket& bucket : program.buckets()) {
      for (const pb::Piece& piece : bucket.pieces()) {
        const int64_t holders = piece.expert_stride() > 0 ? GroupSize(plan, pb::EXPERT) : 1;
        for (int64_t holder = 0; holder < holders; ++holder) {
          const auto index = static_cast<int>(piece.parameter() + holder * piece.expert_stride());
          if (!seen[index]) visit(plan.parameters(index), program, bucket);
          seen[index] = true;
        }
      }
    }
  }
}

int64_t SavedBytesPerElement(const pb::Program& program, const pb::Bucket& bucket) {
  int64_t bytes = 0;
  for (const TensorId id : SavedTensors(bucket))
    bytes += ElementBytes(SavedType(program.tensors(static_cast<int>(id)).dtype()));
  return bytes;
}

int64_t CheckpointBytes(const pb::Plan& plan) {
  uint64_t bytes = 0;
  ForEachHeldParameter(
      plan, [&bytes](const pb::Parameter& parameter, const pb::Program& program, const pb::Bucket& bucket) {
        bytes += parameter.rows() * parameter.cols() * SavedBytesPerElement(program, bucket);
      });
  return static_cast<int64_t>(bytes);
}

int64_t SnapshotBytes(const pb::Plan& plan) {
  int64_t most = 0;
  for (const pb::Program& program : plan.programs()) {
    int64_t bytes = 0;
    for (const pb::Bucket& bucket : program.buckets()) {
      bytes += SavedBytesPerElement(program, bucket) *
               CeilDiv(Elements(program.tensors(static_cast<int>(bucket.master()))),
                       std::min(Copies(plan, bucket), kMostWriters));
    }
    most = std::max(most, bytes);
  }
  return most;
}

}  // namespace mplan
