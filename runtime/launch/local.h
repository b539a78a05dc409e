#pragma once

#include <functional>

namespace mplan {

// Runs `count` ranks from `first_rank` on, each in a child process, and returns the exit status of
// the whole. It forks without exec, so that LibTorch is loaded once, and must therefore come before
// any thread starts and before CUDA is touched.
//
// Signals are passed on, and a second Ctrl-C ends all. No child outlives this process, or another child's
// failure by more than a few seconds.
int RunLocalRanks(int first_rank, int count, const std::function<int(int rank)>& run_rank);

}  // namespace mplan
