#include "compiler/config/run_length.h"

#include <algorithm>
#include <limits>

namespace mplan {
namespace {

int64_t NominalBatch(const TrainSpec& train, int64_t consumed) {
  const RampUpSpec& ramp = train.ramp_up;
  if (ramp.samples == 0 || consumed > ramp.samples) return train.global_batch;
  const int64_t increments = (train.global_batch - ramp.start) / ramp.increment;
  const double samples_each = static_cast<double>(ramp.samples) / static_cast<double>(increments);
  return ramp.start + ramp.increment * static_cast<int64_t>(static_cast<double>(consumed) / samples_each);
}

// How many steps of `batch` samples it takes for the nominal batch to grow. A ramp-up may last
// millions of steps, so this bisects.
int64_t StepsUntilGrowth(const TrainSpec& train, int64_t consumed, int64_t batch) {
  const int64_t nominal = NominalBatch(train, consumed);
  if (nominal == train.global_batch) return std::numeric_limits<int64_t>::max();
  int64_t too_few = 0;
  int64_t enough = (train.ramp_up.samples - consumed) / batch + 1;
  while (enough - too_few > 1) {
    const int64_t middle = too_few + (enough - too_few) / 2;
    (NominalBatch(train, consumed + middle * batch) == nominal ? too_few : enough) = middle;
  }
  return enough;
}

// Megatron-LM multiplies by the unrounded batch. It has no lengths in steps beside a ramp-up,
// so there the true count is used.
int64_t StepsToSamples(const Spec& spec, int64_t steps) {
  return spec.train.ramp_up.samples > 0 ? SamplesIn(BatchPhases(spec, steps))
                                        : steps * spec.train.global_batch;
}

}  // namespace

int64_t BatchUnit(const Spec& spec) { return spec.train.micro_batch * spec.parallel.data; }

int64_t RunningBatch(const Spec& spec, int64_t nominal) {
  return spec.train.round_batch_down ? nominal - nominal % BatchUnit(spec) : nominal;
}

int64_t RunSteps(const Spec& spec) {
  const TrainSpec& train = spec.train;
  if (train.steps > 0) return train.steps;
  const int64_t samples = NominalSamples(spec);
  const int64_t ramp_end = train.ramp_up.samples > 0 ? std::min(train.ramp_up.samples, samples) : -1;
  int64_t steps = 0;
  int64_t consumed = 0;
  while (consumed <= ramp_end) {
    const int64_t batch = NominalBatch(train, consumed);
    const int64_t count =
        std::min(StepsUntilGrowth(train, consumed, batch), (ramp_end - consumed) / batch + 1);
    steps += count;
    consumed += count * batch;
  }
  return steps + std::max<int64_t>(samples - consumed, 0) / train.global_batch;
}

int64_t NominalSamples(const Spec& spec) {
  const TrainSpec& train = spec.train;
  if (train.steps > 0) return StepsToSamples(spec, train.steps);
  return train.samples > 0 ? train.samples : train.tokens / spec.model.seq_length;
}

std::vector<BatchPhase> BatchPhases(const Spec& spec, int64_t steps) {
  std::vector<BatchPhase> phases;
  int64_t consumed = 0;
  while (steps > 0) {
    const int64_t batch = RunningBatch(spec, NominalBatch(spec.train, consumed));
    const int64_t count = std::min(StepsUntilGrowth(spec.train, consumed, batch), steps);
    if (phases.empty() || phases.back().samples != batch) phases.push_back({.samples = batch});
    phases.back().steps += count;
    steps -= count;
    consumed += count * batch;
  }
  return phases;
}

int64_t SamplesIn(const std::vector<BatchPhase>& phases) {
  int64_t samples = 0;
  for (const BatchPhase& phase : phases) samples += phase.steps * phase.samples;
  return samples;
}

int64_t BlendValidationSamples(const Spec& spec, int64_t steps) {
  return (steps / spec.train.eval_interval + 1) * spec.train.eval_steps * spec.train.global_batch;
}

RateLandmarks FindRateLandmarks(const Spec& spec) {
  const OptimizerSpec& rate = spec.optimizer;
  const int64_t length = rate.decay_samples + StepsToSamples(spec, rate.decay_steps);
  const auto end = static_cast<double>(length > 0 ? length : NominalSamples(spec));
  const double warmup = rate.warmup_fraction * end +
                        static_cast<double>(rate.warmup_samples + StepsToSamples(spec, rate.warmup_steps));
  const auto final_decay =
      static_cast<double>(rate.wsd_decay_samples + rate.wsd_decay_steps * spec.train.global_batch);
  return {warmup, rate.schedule == RateSchedule::kWarmupStableDecay ? end - final_decay : warmup, end};
}

}  // namespace mplan
