#include "compiler/verify/experts.h"

#include <algorithm>

#include "schema/error.h"
#include "schema/operands.h"

namespace mplan {
namespace {

struct Room {
  uint64_t sorted = 0;   // A sender's pairs.
  uint64_t arrived = 0;  // The most that all senders can have for one holder.
};

Room RoomAfter(const Rank& rank, const pb::AssignRows& op) {
  const pb::Training& training = rank.plan().training();
  const pb::Tensor& pairs = rank.program().tensors(static_cast<int>(op.rows()));
  const uint64_t own_experts = training.routing().experts() / rank.GroupSize(pb::EXPERT);
  const uint64_t for_each_expert =
      op.capacity() > 0 ? std::min<uint64_t>(pairs.rows(), uint64_t{op.capacity()} * training.micro_batch())
                        : pairs.rows();
  const uint64_t sorted = pairs.rows() * pairs.cols();
  return {.sorted = sorted,
          .arrived = rank.GroupSize(pb::EXPERT_GROUP) * std::min(sorted, own_experts * for_each_expert)};
}

// The least rows of the operands of an op on sorted rows, by name.
uint64_t RowsNeeded(const Rank& rank, const pb::Op& op, std::string_view operand, Room room) {
  if (op.has_exchange_rows() && operand != "all_offsets") {
    if (op.exchange_rows().back() == (operand == "x")) return room.arrived;
    return room.sorted * (op.exchange_rows().back() ? rank.GroupSize(pb::EXPERT_TENSOR) : 1);
  }
  if (IsOnExpertRows(op))
    return operand == "x" || operand == "out" || operand == "d_out" || operand == "d_x" ? room.arrived : 0;
  if (op.has_combine() || op.has_combine_backward())
    return operand == "y" || operand == "d_y" ? room.sorted : 0;
  return op.has_permute() && operand == "out" ? room.sorted : 0;
}

}  // namespace

void CheckRoomForRouting(const Rank& rank) {
  if (!rank.plan().training().has_routing()) return;
  const pb::Program& program = rank.program();
  Room room;
  for (const pb::Block& block : program.blocks()) {
    for (const pb::Op& op : block.ops()) {
      if (!op.has_assign_rows()) continue;
      const Room next = RoomAfter(rank, op.assign_rows());
      room = {.sorted = std::max(room.sorted, next.sorted), .arrived = std::max(room.arrived, next.arrived)};
    }
  }
  for (const pb::Block& block : program.blocks()) {
    for (const pb::Op& op : block.ops()) {
      for (const Operand& operand : Operands(op)) {
        const uint64_t rows = program.tensors(static_cast<int>(operand.tensor)).rows();
        if (const uint64_t needed = RowsNeeded(rank, op, operand.name(), room); rows < needed) {
          throw Error("op `{}` of block `{}` has {} rows in `{}`, and routing can bring {}", op.name(),
                      block.name(), rows, operand.name(), needed);
        }
      }
    }
  }
}

}  // namespace mplan
