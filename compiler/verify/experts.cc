#include "compiler/verify/experts.h"

#include <algorithm>

#include "schema/fp8_blocks.h"
#include "schema/operands.h"
#include "schema/ops/traits.h"
#include "support/error.h"

namespace mplan {
namespace {

// The most rows that any layer's routing can bring.
struct Capacity {
  uint64_t sorted = 0;      // A sender's (token, choice) pairs.
  uint64_t dispatched = 0;  // What all senders can have for one EP rank.
};

Capacity CapacityOf(const Rank& rank) {
  const pb::Training& training = rank.plan().training();
  const uint64_t own_experts = training.routing().experts() / rank.GroupSize(pb::EXPERT);
  Capacity most;
  for (const pb::Block& block : rank.program().blocks()) {
    for (const pb::Op& op : block.ops()) {
      if (!op.has_sort_by_expert()) continue;
      const pb::Tensor& pairs = rank.program().tensors(static_cast<int>(op.sort_by_expert().rows()));
      const uint64_t limit = uint64_t{op.sort_by_expert().capacity()} * training.micro_batch();
      const uint64_t for_each_expert = limit > 0 ? std::min<uint64_t>(pairs.rows(), limit) : pairs.rows();
      const uint64_t sorted = pairs.rows() * pairs.cols();
      const uint64_t from_each_sender = std::min(sorted, own_experts * for_each_expert);
      most.sorted = std::max(most.sorted, sorted);
      most.dispatched = std::max(most.dispatched, rank.GroupSize(pb::EXPERT_GROUP) * from_each_sender);
    }
  }
  return most;
}

// Where all tokens are gathered, only a first chunk has rows in the plan's tensors. 0 otherwise.
uint64_t ChunkRows(const Rank& rank, uint64_t dispatched) {
  uint64_t most = 0;
  for (const pb::Block& block : rank.program().blocks()) {
    for (const pb::Op& op : block.ops()) {
      if (!op.has_place_arrivals()) continue;
      const pb::PlaceArrivals& arrivals = op.place_arrivals();
      const auto takes_later = [&arrivals](const pb::Op& other) {
        return other.has_experts() && other.experts().rows() == arrivals.later_rows() &&
               other.experts().offsets() == arrivals.later_offsets();
      };
      if (arrivals.chunk_rows() < dispatched && std::ranges::none_of(block.ops(), takes_later)) {
        throw Error("op `{}` of block `{}` places {} rows, no op takes any others, and routing can bring {}",
                    op.name(), block.name(), arrivals.chunk_rows(), dispatched);
      }
      most = std::max(most, arrivals.chunk_rows());
    }
  }
  return most;
}

uint64_t RowsNeeded(const Rank& rank, RoutedOperand::Rows rows, Capacity capacity) {
  switch (rows) {
    case RoutedOperand::Rows::kSorted: return capacity.sorted;
    case RoutedOperand::Rows::kCombined: return capacity.sorted * rank.GroupSize(pb::EXPERT_TENSOR);
    case RoutedOperand::Rows::kExpert: break;
  }
  return capacity.dispatched;
}

}  // namespace

void CheckExpertCapacity(const Rank& rank) {
  if (!rank.plan().training().has_routing()) return;
  const Capacity capacity = CapacityOf(rank);
  const int64_t own_experts = rank.plan().training().routing().experts() / rank.GroupSize(pb::EXPERT);
  const uint64_t chunk_rows = ChunkRows(rank, capacity.dispatched);
  for (const pb::Block& block : rank.program().blocks()) {
    for (const pb::Op& op : block.ops()) {
      for (const RoutedOperand& routed : RoutedOperands(op)) {
        const pb::Tensor& tensor = rank.program().tensors(static_cast<int>(routed.tensor));
        const uint64_t rows = routed.is_transposed ? tensor.cols() : tensor.rows();
        uint64_t needed = chunk_rows > 0 ? chunk_rows : RowsNeeded(rank, routed.rows, capacity);
        if (routed.is_transposed) needed = PaddedRows(static_cast<int64_t>(needed), own_experts);
        if (rows >= needed) continue;
        const std::vector<Operand> operands = Operands(op);
        throw Error("op `{}` of block `{}` has {} rows in `{}`, and routing can bring {}", op.name(),
                    block.name(), rows, std::ranges::find(operands, routed.tensor, &Operand::tensor)->name(),
                    needed);
      }
    }
  }
}

}  // namespace mplan
