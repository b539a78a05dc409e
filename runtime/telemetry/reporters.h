// The reporters that OpenReporters combines.
#pragma once

#include <filesystem>
#include <memory>

#include "runtime/telemetry/telemetry.h"

namespace mplan {

// One line that is redrawn in place, on the terminal behind the descriptor.
std::unique_ptr<Reporter> OpenProgressLine(const pb::Plan& plan, int descriptor);

// A line for the first step, each logging interval and the last step.
std::unique_ptr<Reporter> OpenLogLines(const pb::Plan& plan, int descriptor);

// Appends one JSON object a record.
std::unique_ptr<Reporter> OpenMetricsFile(const pb::Plan& plan, const std::filesystem::path& path);

// Starts a new TensorBoard event file in the folder.
std::unique_ptr<Reporter> OpenEventFile(const std::filesystem::path& folder);

}  // namespace mplan
