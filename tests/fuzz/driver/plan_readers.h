#pragma once

#include "compiler/job/script.h"
#include "compiler/report/report.h"

namespace mplan::fuzz {

// What `mplan explain` and `mplan sbatch` do with a plan that has passed its proof.
inline void Describe(const pb::Plan& plan) {
  const Prediction prediction = Predict(plan);
  Explain(plan, prediction);
  ExplainAsJson(plan, prediction);
  ExplainAsHtml(plan, prediction);
  AsTrace(plan, prediction.step);
  JobScript(plan, {.plan = {.path = "/plan.pb"}, .mrun = "mrun"});
}

}  // namespace mplan::fuzz
