// The scratch memory of Gated DeltaNet's fast kernels. runtime/kernels/delta/kernels.h says what the parts
// hold.
#pragma once

#include "schema/kernel_limits.h"
#include "schema/ops.pb.h"
#include "schema/workspace.h"

namespace mplan {

// Where each part starts.
struct DeltaNetWorkspace {
  int64_t mixed = 0;
  int64_t decays = 0;
  int64_t solves = 0;
  int64_t scores = 0;
  int64_t corrections = 0;
  int64_t states = 0;
  int64_t d_states = 0;
  int64_t d_queries = 0;
  int64_t d_keys = 0;
  int64_t d_values = 0;
  int64_t partial_d_filters = 0;
  int64_t partial_d_a_log = 0;
  int64_t partial_d_dt_bias = 0;
  int64_t bytes = 0;
};

inline DeltaNetWorkspace LayOutDeltaNetWorkspace(const pb::DeltaNetShape& shape, int64_t rows,
                                                 bool backward) {
  constexpr int64_t kTokens = gpu::kDeltaNetChunk;
  const int64_t heads = shape.value_heads();
  const int64_t chunks = shape.batch() * CeilDiv(rows / shape.batch(), kTokens);
  const int64_t channels = int64_t{2} * shape.key_heads() * shape.key_size() + heads * shape.value_size();
  WorkspaceParts parts;
  DeltaNetWorkspace layout;
  layout.mixed = parts.Add(rows * channels * 2);
  layout.decays = parts.Add(chunks * heads * gpu::kDeltaNetDecayBytes);
  layout.solves = parts.Add(chunks * heads * kTokens * kTokens * 2);
  layout.scores = parts.Add(chunks * heads * kTokens * kTokens * 2);
  if (backward) {
    const int64_t state_bytes = chunks * heads * shape.key_size() * shape.value_size() * 2;
    layout.corrections = parts.Add(rows * heads * shape.value_size() * 2);
    layout.states = parts.Add(state_bytes);
    layout.d_states = parts.Add(state_bytes);
    layout.d_queries = parts.Add(rows * heads * shape.key_size() * 2);
    layout.d_keys = parts.Add(rows * heads * shape.key_size() * 2);
    layout.d_values = parts.Add(rows * heads * shape.value_size() * 2);
    layout.partial_d_filters = parts.Add(chunks * channels * gpu::kMaxDeltaNetTaps * 4);
    layout.partial_d_a_log = parts.Add(chunks * heads * 4);
    layout.partial_d_dt_bias = parts.Add(chunks * heads * 4);
  }
  layout.bytes = parts.bytes();
  return layout;
}

}  // namespace mplan
