#pragma once

#include <functional>

namespace mplan {

struct LocalEnding {
  int status = 0;  // Of the whole.
  bool was_told_to_stop = false;
};

// Runs `count` ranks from `first_rank` on, each in a child process. It forks without exec, so that LibTorch
// is loaded once, and must therefore come before any thread starts and before CUDA is touched.
//
// Signals are passed on, and a second Ctrl-C ends all. No child outlives this process, or another child's
// failure by more than a few seconds.
LocalEnding RunLocalRanks(int first_rank, int count, const std::function<int(int rank)>& run_rank);

}  // namespace mplan
