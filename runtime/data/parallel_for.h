#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace mplan {

// Calls `work` for each index below `count`. If any throw, so does this, with the lowest index's exception.
void ParallelFor(int64_t count, int threads, const auto& work) {
  std::atomic<int64_t> next = 0;
  std::vector<std::exception_ptr> failures(count);
  const auto take_turns = [&] {
    for (int64_t index = next++; index < count; index = next++) {
      try {
        work(index);
      } catch (...) {
        failures[index] = std::current_exception();
        next = count;
      }
    }
  };
  {
    std::vector<std::jthread> others;
    for (int64_t thread = 1; thread < std::min<int64_t>(threads, count); ++thread)
      others.emplace_back(take_turns);
    take_turns();
  }
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace mplan
