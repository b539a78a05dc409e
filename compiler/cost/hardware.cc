#include "compiler/cost/hardware.h"

#include <cmath>

#include "compiler/config/plan_settings.h"
#include "compiler/cost/kernels.h"
#include "compiler/cost/network.h"
#include "support/error.h"

namespace mplan {
namespace {

// What cuBLASLt's GEMMs have been measured to lose beside 24 held SMs, and beside 4.
constexpr double kInterference = 0.20;
constexpr double kTransferInterference = 0.12;
// From CUPTI's traces of rehearsals: what our grouped GEMMs lose beside 16 held SMs, and the gaps at a fork.
constexpr double kDynamicInterference = 0.085;
constexpr double kForkSeconds = 15e-6;

// docs/planning.md says what each set was fitted to.
constexpr Efficiencies kMrun = {.gemm = 0.69,
                                .fp8_gemm = 0.63,
                                .attention = 0.83,
                                .memory = 0.88,
                                .link = kLinkEfficiency,
                                .kernel_seconds = 2e-6,
                                .interference = kInterference,
                                .dynamic_interference = kDynamicInterference,
                                .transfer_interference = kTransferInterference,
                                .fork_seconds = kForkSeconds};
constexpr Efficiencies kMegatron = {.gemm = 0.66,
                                    .fp8_gemm = 0.60,
                                    .attention = 0.83,
                                    .memory = 0.73,
                                    .link = 0.53,
                                    .kernel_seconds = 2e-6,
                                    .interference = kInterference,
                                    .dynamic_interference = kInterference,
                                    .transfer_interference = kTransferInterference};

void AddMeasurements(const pb::Target& target, Hardware& hardware) {
  hardware.measured_device = target.measured_device();
  for (const std::string& line : target.measured_kernels()) {
    const std::optional<KernelTime> time = ParseKernelTime(line);
    if (!time) throw Error("the plan's target has a kernel time that cannot be read");
    hardware.measured_kernels.Add(*time, FormulaSeconds(time->shape, hardware));
  }
  for (const std::string& line : target.measured_collectives()) {
    const std::optional<CollectiveTime> time = ParseCollectiveTime(line);
    if (!time) throw Error("the plan's target has a collective's time that cannot be read");
    hardware.measured_links.Add(*time, FormulaSeconds(*time, hardware));
  }
}

double Rate(double rate) {
  if (!std::isfinite(rate) || rate <= 0) throw Error("the plan's target has a rate of {}", rate);
  return rate;
}

Hardware DataSheetOf(const pb::Target& target) {
  const bool is_ours = target.kernels() == pb::Target::MRUN;
  return {.flops = Rate(target.flops()),
          .memory_bytes_per_second = Rate(target.memory_bytes_per_second()),
          .nvlink_bytes_per_second = Rate(target.nvlink_bytes_per_second()),
          .network_bytes_per_second = Rate(target.network_bytes_per_second()),
          .host_bytes_per_second = Rate(target.host_bytes_per_second()),
          .kernels = is_ours ? "mrun" : "megatron",
          .efficiencies = is_ours ? kMrun : kMegatron};
}

Hardware HardwareOf(const pb::Target& target) {
  Hardware hardware = DataSheetOf(target);
  AddMeasurements(target, hardware);
  return hardware;
}

}  // namespace

Hardware HardwareOf(const ClusterSpec& cluster) { return HardwareOf(TargetOf(cluster)); }

Hardware HardwareOf(const pb::Plan& plan) { return HardwareOf(plan.target()); }

Hardware DataSheetOf(const pb::Plan& plan) { return DataSheetOf(plan.target()); }

}  // namespace mplan
