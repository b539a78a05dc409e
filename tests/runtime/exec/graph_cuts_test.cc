#include "runtime/device/graph_cuts.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace mplan {
namespace {

using Kernels = std::vector<StreamedKernel>;

void Add(Kernels& kernels, int stream, std::vector<int> after = {}) {
  kernels.push_back({.stream = stream, .after = std::move(after), .name = std::to_string(kernels.size())});
}

// For each kernel, the names of those that end before it starts. Streams join after each piece.
std::vector<std::set<std::string>> Order(const std::vector<Kernels>& pieces) {
  std::vector<std::set<std::string>> all;
  std::set<std::string> done;
  for (const Kernels& piece : pieces) {
    const size_t first = all.size();
    for (size_t index = 0; index < piece.size(); ++index) {
      std::set<std::string> before = done;
      for (size_t earlier = 0; earlier < index; ++earlier) {
        if (piece[earlier].stream != piece[index].stream &&
            std::ranges::count(piece[index].after, earlier) == 0)
          continue;
        before.insert(piece[earlier].name);
        before.insert(all[first + earlier].begin(), all[first + earlier].end());
      }
      all.push_back(before);
    }
    for (const StreamedKernel& kernel : piece) done.insert(kernel.name);
  }
  return all;
}

TEST(GraphCuts, LayersWithOverlapAreCutAfterEveryEighthCollective) {
  Kernels kernels;
  for (int layer = 0; layer < 20; ++layer) {
    const auto start = static_cast<int>(kernels.size());
    Add(kernels, 0, layer > 0 ? std::vector{start - 2} : std::vector<int>{});
    Add(kernels, 1, {start});
    Add(kernels, 0);
  }
  const std::vector<Kernels> pieces = CutIntoGraphs(kernels);
  ASSERT_EQ(pieces.size(), 3);
  EXPECT_EQ(pieces[0].size(), 24);
  EXPECT_EQ(pieces[1].size(), 24);
}

TEST(GraphCuts, NoCutChangesWhatMayRunSideBySide) {
  std::mt19937 random(1);
  size_t cuts = 0;
  for (int trial = 0; trial < 200; ++trial) {
    Kernels kernels;
    for (int index = 0; index < 60; ++index) {
      std::vector<int> after;
      for (int back = 1; back <= std::min(index, 3); ++back) {
        if (random() % 3 != 0) after.push_back(index - back);
      }
      Add(kernels, static_cast<int>(random() % 3), after);
    }
    const std::vector<Kernels> pieces = CutIntoGraphs(kernels);
    ASSERT_EQ(Order(pieces), Order({kernels})) << trial;
    cuts += pieces.size() - 1;
  }
  EXPECT_GT(cuts, 200);
}

}  // namespace
}  // namespace mplan
