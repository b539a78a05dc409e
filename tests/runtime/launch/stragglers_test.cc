#include "runtime/launch/stragglers.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>

namespace mplan {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

// The steps and ranks that are named. The even ranks have one program, and the odd ones a longer one.
std::vector<std::pair<int64_t, int>> Named(int ranks, int64_t steps,
                                           const std::function<double(int64_t step, int rank)>& slowdown,
                                           double step_seconds = 1) {
  StragglerFinder finder;
  std::vector<std::pair<int64_t, int>> named;
  for (int64_t step = 3; step <= steps; step += 3) {
    for (int rank = 0; rank < ranks; ++rank) {
      const ComputeTime time{step, rank % 2, ranks / 2,
                             static_cast<int64_t>(1e6 * (1 + rank % 2) * slowdown(step, rank))};
      for (const Straggler& found : finder.Add({.rank = rank}, ComputeTime::From(time.AsMessage()),
                                               Seconds(step_seconds * static_cast<double>(step)))) {
        EXPECT_NEAR(StragglerIn(AsMessage(found)).slowdown, slowdown(step, found.rank), 1e-5);
        named.emplace_back(step, found.rank);
      }
    }
  }
  return named;
}

TEST(Stragglers, ARankThatStaysSlowIsNamedSoonAndThenRarely) {
  const auto slowdown = [](int64_t step, int rank) { return rank == 2 && step > 30 ? 1.15 : 1; };
  for (const int ranks : {4, 64})
    EXPECT_THAT(Named(ranks, 1500, slowdown), ElementsAre(Pair(36, 2), Pair(1038, 2)));
}

TEST(Stragglers, OthersAreNot) {
  EXPECT_THAT(Named(8, 100, [](int64_t, int rank) { return rank == 2 ? 3 : 1; }, 0.01), IsEmpty());
  EXPECT_THAT(Named(8, 300, [](int64_t, int rank) { return rank == 2 ? 1.05 : 1; }), IsEmpty());
  EXPECT_THAT(Named(8, 300, [](int64_t, int rank) { return rank == 2 ? 0.5 : 1; }), IsEmpty());
  EXPECT_THAT(Named(8, 300, [](int64_t step, int) { return step > 30 ? 2 : 1; }), IsEmpty());
  EXPECT_THAT(Named(8, 300, [](int64_t step, int rank) { return rank == 2 && step % 6 != 0 ? 3 : 1; }),
              IsEmpty());
}

}  // namespace
}  // namespace mplan
