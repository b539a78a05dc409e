#pragma once

#include "schema/plan.pb.h"

namespace mplan {

// What an evaluation needs of each phase's plan. Gradients, master weights and the optimizer's state are cut
// out of its arenas. It writes nothing of the run's, and its `init_from` is the run's folder.
pb::Plan ForEvaluation(pb::Plan run);

}  // namespace mplan
