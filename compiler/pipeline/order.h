// A pipeline schedule is only an order of work. Transfers and slots follow from it (calls.h).
#pragma once

#include <vector>

#include "compiler/ir/module.h"

namespace mplan {

struct Task {
  Phase phase = Phase::kForward;
  int micro_batch = 0;
  int chunk = 0;
};

// Tasks that run with no transfer between them.
using ScheduleStep = std::vector<Task>;

// Each pipeline rank's steps.
using Order = std::vector<std::vector<ScheduleStep>>;

Order TrainingOrder(const ParallelSpec& parallel, int micro_batches);
Order EvaluationOrder(const ParallelSpec& parallel, int micro_batches);

}  // namespace mplan
