#pragma once

#include <cstdint>
#include <vector>

#include "compiler/cost/pipeline_time.h"

namespace mplan {

// For each of `moments` equal parts of a step, the most bytes of the arena that hold something still needed.
std::vector<int64_t> LiveBytes(const pb::Program& program, const RankTime& timeline, double step_seconds,
                               int moments);

// The largest parts of an arena's activations, each at its own peak. They may share bytes.
struct ActivationUse {
  int64_t kept = 0;  // From the forward to the backward pass, for all micro-batches in flight.
  int64_t logits = 0;
  int64_t expert_scratch = 0;  // Room for the rows that other ranks dispatch.
};

ActivationUse MeasureActivations(const pb::Program& program);

}  // namespace mplan
