#include "compiler/verify/races.h"

#include <algorithm>
#include <limits>

#include "schema/update_block.h"
#include "support/error.h"

namespace mplan {
namespace {

bool Conflict(const Access& a, const Access& b) { return (a.writes || b.writes) && a.Overlaps(b); }

// The one way in which NCCL lets a collective's operands overlap.
bool IsInPlace(const CommOp& collective, const View& x, const View& out) {
  if (collective.kind == CommOp::kAllGather) return x.IsShareOf(out, collective.axis);
  if (collective.kind == CommOp::kReduceScatter) return out.IsShareOf(x, collective.axis);
  return (collective.kind == CommOp::kAllReduce || collective.kind == CommOp::kAllMaximum) && x == out;
}

void CheckOperandsApart(const ResolvedBlock& block, const ResolvedOp& op) {
  for (size_t later = 1; later < op.accesses.size(); ++later) {
    for (size_t earlier = 0; earlier < later; ++earlier) {
      const Access& input = op.accesses[earlier];
      const Access& output = op.accesses[later];
      if (!Conflict(input, output)) continue;
      const bool allowed =
          op.comm ? op.op->collective().chunks() <= 1 && IsInPlace(*op.comm, input.view, output.view)
                  : output.field->may_reuse == input.field->descriptor && input.view == output.view;
      if (!allowed) {
        throw Error("{} has overlapping operands `{}` and `{}`", block.Describe(op),
                    input.field->descriptor->name(), output.field->descriptor->name());
      }
    }
  }
}

void CheckIndependent(const ResolvedBlock& block, const ResolvedOp& earlier, const ResolvedOp& later) {
  for (const Access& a : earlier.accesses) {
    for (const Access& b : later.accesses) {
      if (!Conflict(a, b)) continue;
      throw Error("{} races with op `{}` on stream {} for the bytes of `{}`: neither awaits the other",
                  block.Describe(later), earlier.op->name(), earlier.op->stream(), b.buffer->name());
    }
  }
}

// While the update runs, the slots and the other blocks have nothing in the arena.
void CheckRegions(const pb::Program& program, pb::Buffer::Space space,
                  const std::vector<bool>& update_scratch, bool in_update) {
  struct Region {
    ByteRange bytes;
    std::string_view name;
  };
  constexpr ByteRange kEmpty = {.begin = std::numeric_limits<int64_t>::max(), .end = 0};
  Region slots = {.bytes = kEmpty, .name = "the slots"};
  Region shared = {.bytes = kEmpty, .name = "the blocks' shared space"};
  std::vector<Region> regions;
  for (int index = 0; index < program.buffers_size(); ++index) {
    const pb::Buffer& buffer = program.buffers(index);
    if (buffer.space() != space ||
        (buffer.lifetime() != pb::Buffer::RUN && update_scratch[index] != in_update))
      continue;
    const ByteRange bytes = BytesOf(buffer);
    if (buffer.lifetime() == pb::Buffer::RUN) {
      if (buffer.kind() == pb::Buffer::ACTIVATION || buffer.kind() == pb::Buffer::WORKSPACE)
        throw Error("`{}` belongs to one micro-batch, but all of them share it", buffer.name());
      regions.push_back({.bytes = bytes, .name = buffer.name()});
    } else {
      ByteRange& hull = buffer.lifetime() == pb::Buffer::SLOT ? slots.bytes : shared.bytes;
      hull = {.begin = std::min(hull.begin, bytes.begin), .end = std::max(hull.end, bytes.end)};
    }
  }
  if (slots.bytes != kEmpty) {
    const auto stride = static_cast<int64_t>(SlotBytes(program, space));
    if (slots.bytes.end - slots.bytes.begin > stride) throw Error("a slot's buffers overlap the next slot");
    slots.bytes.end += (program.slots() - 1) * stride;
    regions.push_back(slots);
  }
  if (shared.bytes != kEmpty) regions.push_back(shared);
  std::ranges::sort(regions, {}, [](const Region& region) { return region.bytes.begin; });
  for (size_t i = 1; i < regions.size(); ++i) {
    if (regions[i - 1].bytes.Overlaps(regions[i].bytes))
      throw Error("`{}` overlaps `{}` in the arena", regions[i - 1].name, regions[i].name);
  }
}

}  // namespace

void CheckRegions(const pb::Program& program) {
  const std::vector<bool> update_scratch = UpdateScratch(program);
  for (const pb::Buffer::Space space : {pb::Buffer::DEVICE, pb::Buffer::HOST}) {
    for (const bool in_update : {false, true}) CheckRegions(program, space, update_scratch, in_update);
  }
}

void CheckRaces(const ResolvedBlock& block) {
  uint32_t streams = 1;
  for (const ResolvedOp& op : block.ops) {
    CheckOperandsApart(block, op);
    streams = std::max(streams, op.op->stream() + 1);
  }
  if (streams == 1) return;

  // A clock counts, for each stream, the ops that are known to have finished.
  using Clock = std::vector<size_t>;
  std::vector<std::vector<const ResolvedOp*>> launched(streams);
  std::vector<Clock> now(streams, Clock(streams));
  std::vector<Clock> after_op;
  for (const ResolvedOp& op : block.ops) {
    Clock& clock = now[op.op->stream()];
    for (const int awaited : op.after) {
      std::ranges::transform(clock, after_op[awaited], clock.begin(),
                             [](size_t a, size_t b) { return std::max(a, b); });
    }
    for (uint32_t stream = 0; stream < streams; ++stream) {
      for (size_t i = clock[stream]; i < launched[stream].size(); ++i)
        CheckIndependent(block, *launched[stream][i], op);
    }
    launched[op.op->stream()].push_back(&op);
    ++clock[op.op->stream()];
    after_op.push_back(clock);
  }
}

}  // namespace mplan
