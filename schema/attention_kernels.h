// Attention has two sets of fast kernels: cuDNN's, and our own flash attention. This says which an op takes,
// and how much scratch memory that needs.
#pragma once

#include <array>
#include <cstdint>

#include "schema/plan.pb.h"

namespace mplan {

// What the choice rests on. It is the same in both directions.
struct AttentionProblem {
  const pb::AttentionShape& shape;
  int64_t queries = 0;  // Of one sequence.
  int64_t keys = 0;     // More than the queries under context parallelism.
  bool within_documents = false;
};

bool TakesCudnn(const pb::Plan& plan, const AttentionProblem& problem);

// Where the parts of flash attention's workspace start. runtime/kernels/attention/flash.h says what they
// hold.
struct FlashWorkspace {
  int64_t query_ranges = 0;
  int64_t query_spans = 0;
  int64_t key_ranges = 0;
  int64_t key_spans = 0;
  int64_t row_terms = 0;
  int64_t partial_d_k = 0;
  int64_t partial_d_v = 0;
  int64_t bytes = 0;
  int64_t splits = 1;  // So many blocks share the query heads of one key head, so that few keys fill a GPU.
};

FlashWorkspace LayOutFlashWorkspace(const AttentionProblem& problem, bool backward);

// What FP8 attention puts before cuDNN's own workspace: q, k and v rounded to E4M3, and forward the result.
// The backward pass has them widened again to bf16.
struct RoundingWorkspace {
  int64_t scales = 0;
  int64_t partials = 0;
  std::array<int64_t, 3> operands = {};
  int64_t out = 0;
  int64_t bytes = 0;
};

RoundingWorkspace LayOutRoundingWorkspace(const AttentionProblem& problem, bool backward);

// Every attention has at least this much, which the sum of the sinks' gradient counts on.
inline constexpr int64_t kLeastAttentionWorkspaceBytes = int64_t{1} << 20;

int64_t AttentionWorkspaceBytes(const pb::Plan& plan, const AttentionProblem& problem, bool backward);

}  // namespace mplan
