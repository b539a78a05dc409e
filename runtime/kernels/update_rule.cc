#include "runtime/kernels/update_rule.h"

#include "schema/workspace.h"

namespace mplan {

static_assert(sizeof(StepState) <= kStepStateBytes);
static_assert(static_cast<int>(Decay::kMinusSqrt) == pb::LearningRate::Decay_MAX);

UpdateRule MakeUpdateRule(const pb::Optimizer& optimizer) {
  const pb::LearningRate& rate = optimizer.rate();
  return {.initial_rate = rate.initial(),
          .peak_rate = rate.peak(),
          .minimum_rate = rate.minimum(),
          .initial_is_reached = rate.initial_is_reached(),
          .peak_is_reached = rate.peak_is_reached(),
          .decay = static_cast<Decay>(rate.decay()),
          .clip = optimizer.clip(),
          .skip_sigmas = optimizer.skip_sigmas(),
          .minimum_scale = optimizer.loss_scale().minimum(),
          .scale_window = static_cast<int32_t>(optimizer.loss_scale().window()),
          .scale_hysteresis = static_cast<int32_t>(optimizer.loss_scale().hysteresis())};
}

StepState InitialStepState(const pb::Optimizer& optimizer) {
  const pb::LearningRate& rate = optimizer.rate();
  return {.marks = {rate.warmup_end(), rate.decay_start(), rate.decay_end()},
          .loss_scale = optimizer.has_loss_scale() ? optimizer.loss_scale().initial() : 1,
          .overflow_credit = static_cast<int32_t>(optimizer.loss_scale().hysteresis())};
}

}  // namespace mplan
