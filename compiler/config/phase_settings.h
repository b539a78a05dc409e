// The settings of a phase's plan that depend on the other phases.
#pragma once

#include <vector>

#include "compiler/config/config.h"

namespace mplan {

// The next phase starts at the full batch, so a ramp-up must have ended.
void RequireRampUpWithin(const Config& phase, Diagnostics& diagnostics);

// Lays the first phase's schedule of the rate over all of these.
void ShareSchedule(std::vector<Config>& phases, Diagnostics& diagnostics);

// The rate that a step after these phases would have.
double RateReached(const std::vector<Config>& phases);

// Gives the first phases, as long as they read the same blend, the order of one unbroken run.
void ShareSampleOrder(std::vector<Config>& phases);

// Has every phase evaluate the datasets of all, and as many tokens of each, until one `sets_eval_steps`.
void ShareEvaluation(std::vector<Config>& phases, const std::vector<bool>& sets_eval_steps);

}  // namespace mplan
