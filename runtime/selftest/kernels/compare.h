#pragma once

#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "runtime/device/device.h"
#include "runtime/selftest/kernels/case.h"

namespace mplan {

// A case, bound on the GPU. Each run starts from the case's image as it is then.
class BoundCase {
 public:
  BoundCase(Device& gpu, const Case& c);

  Image Run(bool as_graph = false);
  Image RunReference();
  // The reason of each op, or empty.
  std::vector<std::string> Fallbacks() const;

 private:
  Image RunOnGpu(std::vector<StreamedKernel> kernels, bool as_graph);

  Device& gpu_;
  const Case& case_;
  Rank rank_;
  Binding binding_;
  std::vector<StreamedKernel> kernels_;
};

// Makes a case take the kernels that all GPUs from Ampere on share, whatever this one has.
void UseAmpereKernels(Case& c);

// A fault if any op took the fallback, which would compare the reference with itself.
std::string FallbackOf(const BoundCase& bound);

inline bool IsNear(double ours, double theirs, double tolerance) {
  return std::abs(ours - theirs) <= tolerance * std::abs(theirs);
}

struct Expectation {
  double slack = 1;  // Times the error that the output's own rounding explains.
  bool repeats = true;
  bool fallback = false;
  std::vector<TensorId> uncompared;  // Outputs in a layout of the kernel's own, or that the caller judges.
  // fp32 outputs that sum values of the case's type, and so are no more precise than that.
  std::vector<TensorId> rounded_sums;
};

// Runs a case directly, as a CUDA graph and through its reference kernels. Lists where the outputs differ,
// where anything else was written, and whether the wrong path was taken. Empty if all is well.
std::string Faults(Device& gpu, const Case& c, const Expectation& expected = {});

}  // namespace mplan
