// The loss writes the logits' gradient in the forward pass. So the output layer's backward GEMMs can follow
// it there, chunk by chunk, and nothing is computed twice.

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "compiler/ir/uses.h"
#include "compiler/passes/passes.h"
#include "schema/fp8_scale.h"
#include "support/units.h"

namespace mplan {
namespace {

// The ops from an output layer's input to its gradients, and the values that pass only between them.
struct Head {
  Code code;
  std::vector<TensorId> inner;
};

// Takes them out of the code.
Head TakeHead(const Tensors& tensors, Code& code, const pb::CrossEntropy& loss) {
  Head head = {.inner = {loss.logits(), loss.d_logits(), loss.stats()}};
  std::erase(head.inner, kNoTensor);
  const auto is_inner = [&head](const Operand& operand) {
    return std::ranges::count(head.inner, operand.tensor) > 0;
  };
  for (Instruction& next : code) {
    if (std::ranges::none_of(Operands(next.op), is_inner)) continue;
    if (next.op.has_logit_stats()) head.inner.push_back(Results(tensors, next.op).front());
    head.code.push_back({.op = std::exchange(next.op, {}), .layer = next.layer});
  }
  return head;
}

void AppendChunk(Tensors& tensors, const Head& head, int64_t first, int64_t count, Code& code) {
  const int64_t tokens = tensors.TypeOf(head.inner.front()).rows;
  std::unordered_map<TensorId, TensorId> parts;
  for (const TensorId whole : head.inner) {
    Type type = tensors.TypeOf(whole);
    type.rows = type.rows / tokens * count;
    parts[whole] = tensors.New(tensors.buffer(whole).name(), type);
  }
  for (const Instruction& instruction : head.code) {
    pb::Op& op = code.emplace_back(instruction).op;
    for (const Operand& operand : Operands(op)) {
      if (tensors.Lasts(operand.tensor)) continue;
      const auto [part, is_new] = parts.try_emplace(operand.tensor);
      if (is_new) {
        part->second = operand.field->use == pb::SCRATCH ? tensors.NewLike(operand.tensor)
                                                         : tensors.Rows(operand.tensor, first, count);
      }
      SetOperand(op, operand, part->second);
    }
  }
}

// Whichever op now comes first starts a sum, if one of the stage did before.
void Restart(const Tensors& tensors, Code& code, TensorId gradient) {
  std::vector<pb::Op*> sums;
  bool starts = false;
  for (Instruction& next : code) {
    if (!MakesWeightGradient(tensors, next.op) || !Writes(next.op, gradient)) continue;
    starts |= next.op.accumulation() == pb::Op::ADD_AFTER_FIRST;
    sums.push_back(&next.op);
  }
  for (pb::Op* sum : sums)
    sum->set_accumulation(starts && sum == sums.front() ? pb::Op::ADD_AFTER_FIRST : pb::Op::ADD);
}

void ChunkLosses(Tensors& tensors, Code& code, int64_t most_tokens, int64_t row_multiple) {
  const auto is_long = [&](const Instruction& next) {
    return next.op.has_cross_entropy() && tensors.TypeOf(next.op.cross_entropy().logits()).rows > most_tokens;
  };
  for (auto found = std::ranges::find_if(code, is_long); found != code.end();
       found = std::ranges::find_if(code, is_long)) {
    const pb::CrossEntropy loss = found->op.cross_entropy();
    const Head head = TakeHead(tensors, code, loss);
    const int64_t tokens = tensors.TypeOf(loss.logits()).rows;
    const int64_t size = RoundUp(CeilDiv(tokens, CeilDiv(tokens, most_tokens)), row_multiple);
    Code chunks;
    for (int64_t first = 0; first < tokens; first += size)
      AppendChunk(tensors, head, first, std::min(size, tokens - first), chunks);
    code.insert(found, chunks.begin(), chunks.end());
    RemoveCleared(code);
    if (const pb::Op& last = head.code.back().op; MakesWeightGradient(tensors, last))
      Restart(tensors, code, last.gemm().out());
  }
}

}  // namespace

void ChunkLosses(Module& module) {
  // Keeps each chunk of every operand aligned.
  const int64_t row_multiple = module.spec.train.fp8_head ? kFp8Multiple : 8;
  const int64_t most_tokens = module.spec.train.loss_chunk_tokens / row_multiple * row_multiple;
  for (Graph* graph : module.Graphs()) ChunkLosses(module.tensors, graph->code, most_tokens, row_multiple);
}

}  // namespace mplan
