// Plays a finished plan's step on one rank of each pipeline stage.
#pragma once

#include "compiler/cost/pipeline_time.h"

namespace mplan {

// The result points into the plan.
StepTime SimulateStep(const pb::Plan& plan, const Hardware& hardware, int micro_batches);

// What `mrun --rehearse` would take for a step on a rank of that pipeline stage, with `--links` or without.
double RehearsalSeconds(const pb::Plan& plan, Hardware hardware, int pipeline_rank, int micro_batches,
                        bool links);

// A step at the full batch, and what follows from it.
struct Prediction {
  Hardware hardware;
  StepTime step;
  double tokens_per_second = 0;
  double mfu = 0;
  double run_seconds = 0;  // All training steps, without start-up, evaluation and saving.
  double gpu_hours = 0;
};

// By the plan's own hardware profile.
Prediction Predict(const pb::Plan& plan);
Prediction Predict(const pb::Plan& plan, const Hardware& hardware);

// What real routers reach.
inline constexpr double kUsualImbalance = 1.5;
// A step, if the busiest rank on EXPERT got that many times the mean of the rows.
double ImbalancedSeconds(pb::Plan plan, const Hardware& hardware);

}  // namespace mplan
