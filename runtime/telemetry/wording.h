// The phrases that the progress line and the log lines share.
#pragma once

#include <string>

#include "runtime/telemetry/telemetry.h"

namespace mplan {

std::string FormatDuration(double seconds);         // "42s", "3m05s", "2h07m", "12d03h"
std::string FormatThroughput(double tokens_per_s);  // "12,345 tokens/s"
std::string FormatMfu(double mfu);                  // "MFU 48.2%"
std::string FormatDropped(double fraction);         // "dropped 1.25%"
std::string FormatEvaluation(const EvaluationRecord& record);
std::string FormatSpike(const StepRecord& record);  // It must have one.
std::string FormatStraggler(const Straggler& straggler, int64_t step);

}  // namespace mplan
