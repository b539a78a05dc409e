#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/data/samples/samples.h"
#include "schema/plan.pb.h"

namespace mplan {

// Each split holds at least the samples that the plan requests, and is null if it requests none.
struct Datasets {
  std::unique_ptr<Samples> train;
  std::unique_ptr<Samples> validation;
  std::unique_ptr<Samples> test;
  std::vector<std::string> summary;  // Lines for the log: each dataset's size and epochs.
  uint64_t fingerprint = 0;          // Equal on ranks that see the same data.
};

Datasets OpenDatasets(const pb::Plan& plan);

}  // namespace mplan
