#pragma once

#include "runtime/checkpoint/lock.h"
#include "runtime/comm/collectives.h"
#include "runtime/data/corpus.h"
#include "runtime/device/device.h"
#include "runtime/exec/executor.h"
#include "runtime/launch/agreement.h"
#include "runtime/telemetry/telemetry.h"

namespace mplan {

class Recorder;

inline constexpr std::string_view kBetweenSteps = "between steps, reading data or writing results";

// What one rank trains with.
struct Resources {
  const Rank& rank;
  Device& device;
  Collectives* collectives = nullptr;  // Null if the plan has one rank.
  const Executor& executor;
  const Corpus& corpus;
  Agreement& agreement;
  Progress& progress;
  Reporter* reporter = nullptr;      // Null on the ranks that do not report.
  const FolderLock* lock = nullptr;  // Rank 0 holds it, if the plan saves.
  Recorder* recorder = nullptr;      // Null if nothing is captured.
  ComputeTimer* timer = nullptr;     // Null if there is no rank to compare this one with.
};

}  // namespace mplan
