// A run's steps, batches and learning-rate landmarks, counted as Megatron-LM counts them.
#pragma once

#include <cstdint>
#include <vector>

#include "compiler/config/spec.h"

namespace mplan {

// The most micro-batches times pipeline stages in a step. The compiler and the verifier hold the calls of
// each.
inline constexpr int64_t kMaxStepPasses = 1 << 20;

struct BatchPhase {
  int64_t steps = 0;
  int64_t samples = 0;  // In each of those steps.
};

// Every batch is a multiple of this: one micro-batch on each replica.
int64_t BatchUnit(const Spec& spec);

// What a step runs when `nominal` samples are asked for.
int64_t RunningBatch(const Spec& spec, int64_t nominal);

int64_t RunSteps(const Spec& spec);

// The run's length in samples, as the config gives it. Rounding may make the run itself differ.
int64_t NominalSamples(const Spec& spec);

// The batches of the first `steps` steps.
std::vector<BatchPhase> BatchPhases(const Spec& spec, int64_t steps);

int64_t SamplesIn(const std::vector<BatchPhase>& phases);

// What Megatron-LM asks of the validation split for a run of so many steps. It leaves room for one more
// validation after the last.
int64_t BlendValidationSamples(const Spec& spec, int64_t steps);

// In samples trained on.
struct RateLandmarks {
  double warmup_end = 0;
  double decay_start = 0;
  double decay_end = 0;
};

RateLandmarks FindRateLandmarks(const Spec& spec);

}  // namespace mplan
