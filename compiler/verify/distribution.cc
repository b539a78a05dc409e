#include "compiler/verify/distribution.h"

#include <algorithm>
#include <ranges>

#include "support/error.h"

namespace mplan {
namespace {

bool Covers(const Access& later, const Access& earlier) {
  if (later.view == earlier.view && later.columns == earlier.columns) return true;
  return !later.columns && later.view.shift == 0 && later.view.reach.Contains(earlier.view.reach);
}

}  // namespace

Distributions::Distributions(const pb::Plan& plan, const std::vector<RankClass>& classes, Groups& groups)
    : classes_(classes), groups_(groups) {
  for (const RankClass& rank_class : classes) {
    const pb::Program& program = ProgramOf(plan, rank_class);
    std::vector<BufferState>& buffers = buffers_.emplace_back(program.buffers_size());
    for (const pb::Bucket& bucket : program.buckets()) {
      const auto is_sliced = [this](const pb::Piece& piece) {
        return Varies(piece.row_axis()) || Varies(piece.col_axis()) ||
               (piece.expert_stride() > 0 && Varies(pb::EXPERT));
      };
      buffers[program.tensors(static_cast<int>(bucket.weights())).buffer()] = {
          .holds_bucket = true, .sliced = std::ranges::any_of(bucket.pieces(), is_sliced)};
    }
  }
}

Distribution Distributions::Read(int rank_class, const Access& access) {
  const BufferState& buffer = buffers_[rank_class][access.tensor->buffer()];
  const bool differs = buffer.sliced || (access.view.shift != 0 && Varies(access.view.axis));
  Distribution read = differs ? Distribution::kDiffers : Distribution::kReplicated;
  for (const Part& part : std::views::reverse(buffer.parts)) {
    if (part.written->Overlaps(access)) read = std::max(read, part.distribution);
    // A rank's own share may have been written over an older whole.
    if (Covers(*part.written, access)) break;
  }
  return read;
}

void Distributions::Write(int rank_class, const Access& access, Distribution distribution) {
  BufferState& buffer = buffers_[rank_class][access.tensor->buffer()];
  const bool is_cast = access.buffer->kind() == pb::Buffer::WEIGHT && !buffer.holds_bucket;
  if (access.field->use == pb::SCRATCH || (access.Lasts() && !is_cast)) return;
  if (access.view.shift != 0 && Varies(access.view.axis))
    distribution = std::max(distribution, Distribution::kDiffers);
  std::erase_if(buffer.parts, [&access](const Part& part) { return Covers(access, *part.written); });
  buffer.parts.push_back({.written = &access, .distribution = distribution});
}

Distribution Distributions::Communicate(int rank_class, const ResolvedOp& op, Distribution inputs) {
  const CommOp& comm = *op.comm;
  // Integers only say where the tokens go.
  if (comm.axis == pb::EXPERT_GROUP && comm.kind == CommOp::kAllGather &&
      op.accesses.front().tensor->dtype() != pb::I32)
    return Distribution::kRouted;
  if (comm.axis == pb::EXPERT_GROUP && comm.kind == CommOp::kReduceScatter) return Distribution::kDiffers;
  switch (comm.kind) {
    case CommOp::kDispatch: return Distribution::kRouted;
    case CommOp::kCombine: return Distribution::kDiffers;
    case CommOp::kSend:
      in_flight_[{rank_class, classes_[rank_class].Peer(comm.peer)}].push_back(inputs);
      break;
    case CommOp::kReceive: {
      std::deque<Distribution>& messages = in_flight_[{classes_[rank_class].Peer(comm.peer), rank_class}];
      inputs = messages.front();
      messages.pop_front();
      break;
    }
    case CommOp::kAllReduce:
    case CommOp::kAllMaximum:
    case CommOp::kAllGather:
      if (groups_.Contains(comm.axis, pb::TENSOR)) return Distribution::kReplicated;
      [[fallthrough]];
    case CommOp::kReduceScatter:
    case CommOp::kAllToAll:
      if (Varies(comm.axis)) return std::max(inputs, Distribution::kDiffers);
  }
  return inputs;
}

bool Distributions::AwaitsMessage(int rank_class, const ResolvedBlock& block) {
  if (!IsTransfer(*block.block)) return false;
  const CommOp& comm = *block.ops.front().comm;
  return comm.kind == CommOp::kReceive &&
         in_flight_[{classes_[rank_class].Peer(comm.peer), rank_class}].empty();
}

void Distributions::Run(int rank_class, const ResolvedBlock& block) {
  std::vector<Distribution>& known = inputs_[&block];
  for (size_t index = 0; index < block.ops.size(); ++index) {
    const ResolvedOp& op = block.ops[index];
    const auto refuse = [&](std::string_view fault) {
      throw Error("on rank {}, {} {}", classes_[rank_class].first_rank, block.Describe(op), fault);
    };
    Distribution inputs = Distribution::kReplicated;
    for (const Access& access : op.accesses) {
      if (access.reads) inputs = std::max(inputs, Read(rank_class, access));
    }
    if (index == known.size()) known.push_back(inputs);
    if (known[index] != inputs) refuse("reads values that differ between ranks in only some micro-batches");
    if (op.comm && op.comm->Sums() && op.comm->axis == pb::TENSOR && inputs == Distribution::kReplicated &&
        !op.accesses.front().Lasts())
      refuse("sums over tp what is already the same on all its members");
    const Distribution results = op.comm ? Communicate(rank_class, op, inputs) : inputs;
    for (const Access& access : op.accesses) {
      if (access.writes) Write(rank_class, access, results);
    }
  }
}

void Distributions::Follow(const MicroBatchPath& path) {
  if (!followed_.insert(path).second) return;
  std::vector<size_t> next(path.size());
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank_class = 0; rank_class < std::ssize(path); ++rank_class) {
      const std::vector<const ResolvedBlock*>& blocks = path[rank_class];
      for (size_t& i = next[rank_class]; i < blocks.size() && !AwaitsMessage(rank_class, *blocks[i]); ++i) {
        Run(rank_class, *blocks[i]);
        moved = true;
      }
    }
  }
  for (size_t index = 0; index < path.size(); ++index) {
    if (next[index] == path[index].size()) continue;
    throw Error("on rank {}, block `{}` awaits a message that its own micro-batch sends only later",
                classes_[index].first_rank, path[index][next[index]]->block->name());
  }
}

}  // namespace mplan
