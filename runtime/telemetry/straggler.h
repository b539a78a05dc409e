#pragma once

#include <string>

namespace mplan {

// A rank that keeps computing more slowly than those with the same program.
struct Straggler {
  int rank = 0;
  std::string node;
  std::string gpu;      // Its UUID. Empty on the CPU.
  double slowdown = 0;  // Its time over their median.
};

}  // namespace mplan
