// What the cost model knows of a cluster: its data sheet, and how much of that the kernels reach.
#pragma once

#include <cmath>
#include <string>

#include "compiler/config/spec.h"
#include "compiler/cost/corrections.h"
#include "schema/plan.pb.h"

namespace mplan {

// The first five are shares of the data sheet. None belongs to any one model.
struct Efficiencies {
  double gemm = 0;       // On whole tiles, once memory is no limit.
  double fp8_gemm = 0;   // Likewise, of the FP8 peak.
  double attention = 0;  // On long sequences with wide heads.
  double memory = 0;
  double link = 0;
  double kernel_seconds = 0;  // What a kernel takes with nothing to do.
  // The share of their speed that kernels lose beside a collective: cuBLASLt's GEMMs, which give each
  // processor a fixed part, and the other kernels, whose work goes where there is room.
  double interference = 0;
  double dynamic_interference = 0;
  double transfer_interference = 0;  // Beside a pipeline's transfers, which hold fewer processors.
  double fork_seconds = 0;  // What both streams lose where a block starts a collective beside its kernels.

  // For kernels that spend this share of their time in GEMMs.
  double InterferenceWith(double of_gemms) const {
    return std::lerp(dynamic_interference, interference, of_gemms);
  }
};

struct Hardware {
  double flops = 0;  // Dense, in 16 bits.
  double memory_bytes_per_second = 0;
  double nvlink_bytes_per_second = 0;  // Both links are for one GPU, in one direction.
  double network_bytes_per_second = 0;
  double host_bytes_per_second = 0;
  std::string kernels;  // Whose efficiencies these are.
  Efficiencies efficiencies;
  // From `mrun --calibrate`. They correct what the above give.
  std::string measured_device;
  KernelCorrections measured_kernels;
  LinkCorrections measured_links;
  bool rehearses = false;  // One rank runs alone, and copies stand in for its communication.
};

Hardware HardwareOf(const ClusterSpec& cluster);
Hardware HardwareOf(const pb::Plan& plan);
// Without the measurements. The compiler chooses by this, so that they change no plan.
Hardware DataSheetOf(const pb::Plan& plan);

}  // namespace mplan
