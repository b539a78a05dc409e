#include "schema/total_bounds.h"

#include "support/error.h"

namespace mplan {
namespace {

// Each is above what a config can ask for.
constexpr double kMaxDeviceBytes = 0x1p60;
constexpr double kMaxParameters = 0x1p58;
constexpr double kMaxTokens = 9e18;
constexpr double kMaxSeconds = 0x1p32;

double Real(uint64_t value) { return static_cast<double>(value); }

void RequireAtMost(double most, double value, std::string_view what) {
  if (value < 0 || value > most) throw Error("it has {:g} {}, which is out of range", value, what);
}

}  // namespace

void CheckTotalBounds(const pb::Plan& plan) {
  RequireAtMost(kMaxDeviceBytes, Real(plan.device_bytes()), "bytes on a GPU");
  RequireAtMost(kMaxDeviceBytes, Real(plan.reserve_bytes()), "bytes in reserve");
  RequireAtMost(kMaxSeconds, plan.placement().timeout_seconds(), "seconds as its timeout");
  RequireAtMost(kMaxSeconds, plan.checkpointing().margin_seconds(), "seconds as its margin");
  double parameters = 0;
  for (const pb::Parameter& parameter : plan.parameters())
    parameters += Real(parameter.rows()) * Real(parameter.cols());
  RequireAtMost(kMaxParameters, parameters, "parameters");
  double samples = 0;
  for (const pb::BatchPhase& phase : plan.training().phases())
    samples += Real(phase.steps()) * phase.samples();
  RequireAtMost(kMaxTokens, samples * plan.training().seq_length(), "tokens to train on");
  const pb::Duration& length = plan.training().length();
  double unit_tokens = length.unit() == pb::Duration::TOKENS ? 1 : plan.training().seq_length();
  if (length.unit() == pb::Duration::STEPS) unit_tokens *= plan.training().phases().rbegin()->samples();
  RequireAtMost(kMaxTokens, Real(length.count()) * unit_tokens, "tokens in its length");
  RequireAtMost(kMaxSeconds, plan.checkpointing().minutes(), "minutes between saves");
  RequireAtMost(kMaxSeconds, plan.checkpointing().mtbf_hours(), "hours between failures");
}

}  // namespace mplan
