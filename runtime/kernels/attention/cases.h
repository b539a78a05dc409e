#pragma once

#include <cmath>

#include "runtime/selftest/kernels/case.h"
#include "runtime/selftest/kernels/compare.h"

namespace mplan {

// With more keys than queries, the case must have joined the context axis.
struct AttentionCase {
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t qk_size = 0;
  int64_t queries = 0;  // Of one sequence.
  int64_t keys = 0;
  int64_t v_size = qk_size;
  double scale = 1 / std::sqrt(qk_size);
  bool apart = false;  // q, k, v and their gradients each have their own stride. Otherwise they are packed.
  int64_t window = 0;
  float dropout = 0;
  uint64_t document_length = 0;  // The mean. 0: no documents.
  bool sinks = false;
  float score_limit = 0;
  bool fp8 = false;
};

pb::Attention& AddAttention(Case& c, const AttentionCase& size);
pb::AttentionBackward& AddAttentionBackward(Case& c, const AttentionCase& size, const pb::Attention& forward);
pb::AttentionBackward& AddBothAttentions(Case& c, const AttentionCase& size);

// Both directions.
void AddSharedKeys(Case& c, int64_t own_size, int64_t shared_size);

// Whether its first op is one for cuDNN.
bool TakesCudnn(const Case& c);

// Each of these judges a case that has both directions, as `Faults` does.
std::string AttentionFaults(Device& gpu, const Case& c);
// For one sequence that is as long as a head. cuDNN draws its own mask, so each
// weight must be the reference's, scaled, or else dropped in both passes.
std::string DropoutFaults(Device& gpu, const Case& c);

}  // namespace mplan
