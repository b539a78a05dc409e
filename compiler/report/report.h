#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "compiler/cost/time.h"
#include "schema/plan.pb.h"

namespace mplan {

// A few lines: the model, the layout, the memory and the run.
std::string Summarise(const pb::Plan& plan);

// The summary, the predicted time, then each pipeline rank's layers and memory.
std::string Explain(const pb::Plan& plan, const Prediction& prediction);

// One JSON object, as docs/commands.md describes it.
std::string ExplainAsJson(const pb::Plan& plan, const Prediction& prediction);

// One page that needs no other file.
std::string ExplainAsHtml(const pb::Plan& plan, const Prediction& prediction);

// In the Trace Event format, which Perfetto opens.
std::string AsTrace(const pb::Plan& plan, const StepTime& step);

// What differs in settings, memory and time.
std::string Compare(const pb::Plan& before, const pb::Plan& after);

// The main thing to improve, in one sentence.
std::string Advice(const pb::Plan& plan, const StepTime& step);

// "tensor-parallel communication"
std::string Describe(Activity activity);

// "12.3 ms", "4.56 s", "7.8 days"
std::string FormatSeconds(double seconds);

// "0.25", "1,966"
std::string FormatGpuHours(double hours);

// Those of training, one for each chunk.
std::vector<const pb::Block*> ForwardBlocks(const pb::Program& program);

}  // namespace mplan
