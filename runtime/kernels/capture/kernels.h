// The kernels that sum what a capture records.
#pragma once

#include "runtime/kernels/routing/kernels.h"

namespace mplan::gpu {

// Numbered as pb::SumRouter::Term.
enum class RouterTerm : uint8_t { kProbabilities, kEntropy, kScores };

struct SumRouterArgs {
  Matrix logits, bias, out;
  RouterTerm term;
  bool sigmoid;
};
void Launch(const SumRouterArgs& args, cudaStream_t stream);

struct CountChoicesArgs {
  Choices choices;
  const int32_t* rows;
  int32_t* chosen;
  int32_t* kept;
  int groups;
  int experts;
};
void Launch(const CountChoicesArgs& args, cudaStream_t stream);

struct TopLogitsArgs {
  Matrix logits, values;
  int32_t* columns;
  int real_cols;
};
void Launch(const TopLogitsArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
