#pragma once

#include "schema/plan.pb.h"

namespace mplan {

// Under even routing, a rank's experts get as many rows as it dispatches, times the ranks on EXPERT_TENSOR.
// This is that many, times the plan's imbalance.
double BusiestExpertRows(const pb::Plan& plan);

// The least that an op must do. The experts' rows are counted as above.
struct OpWork {
  double flops = 0;     // Of GEMMs, attention's too.
  double bytes = 0;     // Read and written.
  bool in_fp8 = false;  // Its FLOPs, at twice the peak rate.
};

OpWork WorkOf(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, bool accumulates);

}  // namespace mplan
