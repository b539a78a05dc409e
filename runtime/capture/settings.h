// What a run captures and where to: a flag wins over a variable, and a variable over the plan.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/capture/flags.h"
#include "runtime/capture/store/store.h"
#include "schema/hooks.h"
#include "schema/rank.h"

namespace mplan {

enum class RunPhase : uint8_t { kTrain, kValid, kTest };

struct CaptureSettings {
  std::array<HookSet, 3> hooks;  // By RunPhase.
  int64_t interval = 1;
  int64_t host_bytes = 0;
  CaptureStoreSettings store;
  std::vector<std::string> warnings;  // Of what was asked for, and has no effect.

  const HookSet& HooksIn(RunPhase phase) const { return hooks.at(static_cast<size_t>(phase)); }
  HookSet HooksInAny() const;
};

// Nothing if capture is off. Throws Error for a bad value, and for a hook or a layer that the plan lacks.
std::optional<CaptureSettings> ResolveCapture(const Rank& rank, const std::filesystem::path& plan_path,
                                              const GivenCaptureFlags& flags);

// The line for a run that captures nothing. Empty if it has no hooks and nothing was asked for.
std::string DescribeCaptureOff(const pb::Plan& plan, const GivenCaptureFlags& flags);

}  // namespace mplan
