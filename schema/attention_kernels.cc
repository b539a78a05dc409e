#include "schema/attention_kernels.h"

#include <algorithm>

#include "schema/kernel_limits.h"
#include "schema/tensor.h"
#include "schema/workspace.h"

namespace mplan {
namespace {

// The limits of cuDNN's backward kernels, which are the narrower, as the pinned frontend checks them.
bool CudnnTakesHeads(pb::Target::Architecture architecture, const pb::AttentionShape& shape) {
  if (architecture == pb::Target::BLACKWELL && shape.qk_size() == 192 && shape.v_size() == 128) return true;
  return std::max(shape.qk_size(), shape.v_size()) <= (architecture == pb::Target::HOPPER ? 256U : 128U);
}

int64_t CudnnBackwardBytes(const AttentionProblem& problem) {
  constexpr int64_t kTile = 128;
  const int64_t batch = problem.shape.batch();
  const int64_t heads = problem.shape.heads();
  const int64_t kv_heads = problem.shape.kv_heads();
  const int64_t head_size = std::max(problem.shape.qk_size(), problem.shape.v_size());
  // Under context parallelism, the two pieces of the queries take turns.
  const bool in_pieces = problem.keys > problem.queries;
  const int64_t rows = batch * heads * RoundUp(in_pieces ? problem.queries / 2 : problem.queries, kTile);
  const int64_t row_bytes = 4 + head_size * 4;
  // The 16-bit gradients of one head's keys and values.
  const int64_t head_bytes = batch * problem.keys * head_size * 4;
  const int64_t for_each_query_head = kv_heads < heads ? heads * head_bytes : 0;
  const int64_t for_early_piece = in_pieces ? kv_heads * head_bytes / 2 : 0;
  return rows * row_bytes + for_each_query_head + for_early_piece;
}

int64_t Splits(const AttentionProblem& problem) {
  constexpr int64_t kEnoughBlocks = 512;
  const pb::AttentionShape& shape = problem.shape;
  const int64_t blocks = int64_t{shape.batch()} * shape.kv_heads() * CeilDiv(problem.keys, 128);
  const int64_t sharing = shape.heads() / shape.kv_heads();
  int64_t splits = 1;
  while (splits < sharing && (sharing % splits != 0 || blocks * splits < kEnoughBlocks)) ++splits;
  return splits;
}

}  // namespace

// To keep to documents or to repeat bit for bit, cuDNN would need memory of the length squared. Under context
// parallelism its causal mask is aligned to the bottom right, which it does not combine with dropout.
bool TakesCudnn(const pb::Plan& plan, const AttentionProblem& problem) {
  const pb::AttentionShape& shape = problem.shape;
  if (problem.within_documents || plan.training().deterministic()) return false;
  if (!CudnnTakesHeads(plan.target().architecture(), shape)) return false;
  if (problem.keys == problem.queries) return problem.queries > 1;
  const int64_t piece = problem.queries / 2;
  const int64_t piece_stats_bytes = piece * shape.batch() * shape.heads() * 4;
  return piece > 1 && piece_stats_bytes % gpu::kOperandAlignment == 0 && shape.dropout().probability() == 0;
}

FlashWorkspace LayOutFlashWorkspace(const AttentionProblem& problem, bool backward) {
  const pb::AttentionShape& shape = problem.shape;
  const int64_t batch = shape.batch();
  const auto span_bytes = [batch](int64_t rows) {
    return batch * CeilDiv(rows, gpu::kFlashRows) * gpu::kFlashSpanBytes;
  };
  WorkspaceParts parts;
  FlashWorkspace layout;
  layout.query_ranges = parts.Add(batch * problem.queries * 8);
  layout.query_spans = parts.Add(span_bytes(problem.queries));
  if (backward) {
    layout.splits = Splits(problem);
    const int64_t partial_heads =
        layout.splits > 1 ? batch * problem.keys * shape.kv_heads() * layout.splits : 0;
    layout.key_ranges = parts.Add(batch * problem.keys * 8);
    layout.key_spans = parts.Add(span_bytes(problem.keys));
    layout.row_terms = parts.Add(batch * shape.heads() * problem.queries * 8);
    layout.partial_d_k = parts.Add(partial_heads * shape.qk_size() * 2);
    layout.partial_d_v = parts.Add(partial_heads * shape.v_size() * 2);
  }
  layout.bytes = parts.bytes();
  return layout;
}

RoundingWorkspace LayOutRoundingWorkspace(const AttentionProblem& problem, bool backward) {
  const pb::AttentionShape& shape = problem.shape;
  if (!shape.fp8()) return {};
  const int64_t column_bytes = shape.batch() * problem.queries * (backward ? 2 : 1);
  WorkspaceParts parts;
  RoundingWorkspace layout;
  layout.scales = parts.Add(kBufferAlignment);
  layout.partials = parts.Add(std::ssize(layout.operands) * gpu::kAttentionAmaxPartials * 4);
  layout.operands = {parts.Add(column_bytes * shape.heads() * shape.qk_size()),
                     parts.Add(column_bytes * shape.kv_heads() * shape.qk_size()),
                     parts.Add(column_bytes * shape.kv_heads() * shape.v_size())};
  if (!backward) layout.out = parts.Add(column_bytes * shape.heads() * shape.v_size());
  layout.bytes = parts.bytes();
  return layout;
}

int64_t AttentionWorkspaceBytes(const pb::Plan& plan, const AttentionProblem& problem, bool backward) {
  if (!TakesCudnn(plan, problem))
    return std::max(kLeastAttentionWorkspaceBytes, LayOutFlashWorkspace(problem, backward).bytes);
  return kLeastAttentionWorkspaceBytes + LayOutRoundingWorkspace(problem, backward).bytes +
         (backward ? CudnnBackwardBytes(problem) : 0);
}

}  // namespace mplan
