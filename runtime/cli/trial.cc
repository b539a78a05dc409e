#include "runtime/cli/trial.h"

#include <algorithm>

namespace mplan {

pb::Plan ForTrial(pb::Plan plan, int64_t steps) {
  plan.clear_checkpointing();
  plan.mutable_logging()->clear_tensorboard_dir();
  pb::Training& training = *plan.mutable_training();
  pb::BatchPhase phase = std::ranges::max(training.phases(), {}, &pb::BatchPhase::samples);
  phase.set_steps(steps);
  training.clear_phases();
  training.clear_skip_steps();
  *training.add_phases() = phase;

  // Without samples nothing is evaluated, but evaluation is still bound and its memory counts.
  pb::Data& data = *plan.mutable_data();
  data.clear_evaluated();
  data.clear_requested_samples();
  for (const int64_t samples : {steps * phase.samples(), int64_t{0}, int64_t{0}})
    data.add_requested_samples(samples);

  // A real run overflows, and skips its updates, until its loss scale has fallen.
  if (plan.optimizer().has_loss_scale()) {
    plan.mutable_optimizer()->mutable_loss_scale()->set_initial(1);
    plan.mutable_optimizer()->mutable_loss_scale()->set_window(0);
  }
  return plan;
}

}  // namespace mplan
