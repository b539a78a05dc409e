#pragma once

#include <map>
#include <string>
#include <utility>

#include "compiler/cost/hardware.h"

namespace mplan {

// From the data sheet and the efficiencies alone, whatever was measured.
double FormulaSeconds(const KernelShape& shape, const Hardware& hardware);

// The kernels of one plan, which must outlive it.
class Kernels {
 public:
  Kernels(const pb::Plan& plan, const Hardware& hardware) : plan_(plan), hardware_(hardware) {}

  // What an op takes on a GPU that does nothing else. For one that communicates, that is in a rehearsal.
  double Seconds(const pb::Program& program, const pb::Op& op, bool accumulates);

 private:
  const pb::Plan& plan_;
  const Hardware& hardware_;
  // By shape and flavour. A correction weighs hundreds of measurements, and all layers have the same few ops.
  std::map<std::pair<KernelShape, std::string>, double> corrected_seconds_;
};

}  // namespace mplan
