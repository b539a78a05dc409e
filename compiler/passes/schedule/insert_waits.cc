#include <algorithm>
#include <map>
#include <unordered_map>

#include "compiler/passes/passes.h"
#include "schema/operands.h"

namespace mplan {
namespace {

// An access by an op on a side stream.
struct Access {
  int op = 0;
  uint32_t stream = 0;
  bool writes = false;
  int64_t begin = 0;  // Within the buffer.
  int64_t end = 0;
};

Access AccessOf(const Tensors& tensors, const Operand& operand, int index, uint32_t stream) {
  const pb::Tensor& tensor = tensors.tensor(operand.tensor);
  const auto begin = static_cast<int64_t>(tensor.offset());
  // A shifted view lies somewhere else on each rank.
  const int64_t end = tensor.shift_bytes() > 0 ? static_cast<int64_t>(tensors.buffer(operand.tensor).bytes())
                                               : begin + SpanBytes(tensor);
  return {.op = index, .stream = stream, .writes = operand.writes, .begin = begin, .end = end};
}

// No op needs a copy to the host, but its memory is free only once the main stream has awaited it. That
// happens after the next run of copies has started, so that the link stays busy.
class Departures {
 public:
  // Takes each op in turn, and gives the copy that the main stream must have awaited by then, or -1.
  int Due(const pb::Op& op, int index) {
    const bool copies = op.stream() == kToHostStream || op.stream() == kFromHostStream;
    if (copies && !in_run_) due_ = latest_;
    if (op.stream() == kToHostStream) latest_ = index;
    in_run_ = copies;
    return due_;
  }

 private:
  int latest_ = -1;
  int due_ = -1;
  bool in_run_ = false;
};

void InsertWaits(const Tensors& tensors, pb::Block& block) {
  Departures departures;
  std::unordered_map<uint32_t, std::vector<Access>> side_accesses;  // By buffer.
  std::map<std::pair<uint32_t, uint32_t>, int> awaited;             // By waiting stream and awaited stream.
  int last_main_op = -1;
  for (int index = 0; index < block.ops_size(); ++index) {
    pb::Op& op = *block.mutable_ops(index);
    std::map<uint32_t, int> needs;
    // A side op awaits all main work before it, so memory that was free by then is free for it.
    if (op.stream() != 0 && last_main_op >= 0) needs[0] = last_main_op;
    if (const int due = departures.Due(op, index); op.stream() == 0 && due >= 0) needs[kToHostStream] = due;
    for (const Operand& operand : Operands(op)) {
      const Access access = AccessOf(tensors, operand, index, op.stream());
      std::vector<Access>& earlier = side_accesses[tensors.tensor(operand.tensor).buffer()];
      for (const Access& other : earlier) {
        if (other.stream != access.stream && (other.writes || access.writes) && other.begin < access.end &&
            access.begin < other.end) {
          needs[other.stream] = std::max(needs[other.stream], other.op);
        }
      }
      if (op.stream() != 0) earlier.push_back(access);
    }
    for (const auto& [stream, other] : needs) {
      int& known = awaited.try_emplace({op.stream(), stream}, -1).first->second;
      if (other <= known) continue;
      op.add_after(other);
      if (op.when() == pb::Op::ALWAYS) known = other;
    }
    if (op.stream() == 0) last_main_op = index;
  }
}

}  // namespace

void InsertWaits(Module& module) {
  for (pb::Program& program : *module.plan.mutable_programs()) {
    for (pb::Block& block : *program.mutable_blocks()) {
      if (std::ranges::any_of(block.ops(), [](const pb::Op& op) { return op.stream() != 0; }))
        InsertWaits(module.tensors, block);
    }
  }
}

}  // namespace mplan
