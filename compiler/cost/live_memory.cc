#include "compiler/cost/live_memory.h"

#include <algorithm>
#include <unordered_map>

#include "schema/operands.h"

namespace mplan {
namespace {

// What one micro-batch holds after each op. A stage's blocks are stored in the order in which it meets them.
std::unordered_map<const pb::Op*, int64_t> HeldAfter(const pb::Program& program) {
  std::vector<const pb::Op*> ops;
  std::map<uint32_t, std::pair<size_t, size_t>> lives;  // By buffer: its first op and its last.
  for (const pb::Block& block : program.blocks()) {
    if (IsTransfer(block)) continue;
    for (const pb::Op& op : block.ops()) {
      for (const Operand& operand : Operands(op)) {
        const uint32_t buffer = program.tensors(static_cast<int>(operand.tensor)).buffer();
        lives.try_emplace(buffer, ops.size(), 0).first->second.second = ops.size();
      }
      ops.push_back(&op);
    }
  }
  std::vector<int64_t> changes(ops.size());
  for (const auto& [index, life] : lives) {
    const pb::Buffer& buffer = program.buffers(static_cast<int>(index));
    if (buffer.lifetime() == pb::Buffer::RUN || buffer.space() != pb::Buffer::DEVICE) continue;
    changes[life.first] += static_cast<int64_t>(buffer.bytes());
    changes[life.second] -= static_cast<int64_t>(buffer.bytes());
  }
  std::unordered_map<const pb::Op*, int64_t> held;
  int64_t bytes = 0;
  for (size_t i = 0; i < ops.size(); ++i) held[ops[i]] = bytes += changes[i];
  return held;
}

}  // namespace

std::vector<int64_t> LiveBytes(const pb::Program& program, const RankTime& timeline, double step_seconds,
                               int moments) {
  int64_t live = 0;
  for (const pb::Buffer& buffer : program.buffers()) {
    if (buffer.lifetime() == pb::Buffer::RUN && buffer.space() == pb::Buffer::DEVICE)
      live += static_cast<int64_t>(buffer.bytes());
  }
  const auto held_after = HeldAfter(program);
  std::vector<int64_t> most = {live};
  std::map<int, int64_t> held_by_slot;
  for (const TimedCall& call : timeline.calls) {
    if (call.call.stream != 0) continue;
    int64_t& held = held_by_slot[call.call.slot];
    for (const TimedOp& op : call.detail->ops) {
      if (op.op->stream() != 0) continue;
      const int moment =
          std::min(static_cast<int>((call.start + op.end) / step_seconds * moments), moments - 1);
      if (moment >= std::ssize(most)) most.resize(moment + 1, live);
      live += held_after.at(op.op) - held;
      held = held_after.at(op.op);
      most.back() = std::max(most.back(), live);
    }
  }
  most.resize(moments, live);
  return most;
}

}  // namespace mplan
