// The QK norm and partial rotary positions against their twins.
#include "tests/runtime/kernels/cuda/fixture.h"

namespace mplan {
namespace {

using KernelsOnHeads = TypedGpuTest;
INSTANTIATE_TEST_SUITE_P(Small, KernelsOnHeads, testing::Values(pb::F32, pb::BF16, pb::F16), TypeName);

// Each size of team, heads with a ragged end, each kind alone, and more heads than teams.
TEST_P(KernelsOnHeads, Norm) {
  for (const HeadsSize heads : {HeadsSize{1, 1, 1, 6}, HeadsSize{7, 3, 1, 10}, HeadsSize{33, 4, 2, 24},
                                HeadsSize{5, 2, 0, 64}, HeadsSize{9, 0, 1, 80}, HeadsSize{1100, 4, 1, 256}}) {
    for (const bool varied : {false, true}) {
      const auto build = [&](Case& c) {
        c.accumulate = varied;
        c.skew = varied ? 1 : 0;
        AddHeadNorms(c, heads, {.in_place = true});
        AddHeadNorms(c, heads, {.centred = true});
      };
      EXPECT_EQ(FaultsOf(GetParam(), build), "") << heads.size;
    }
  }
}

TEST_P(KernelsOnHeads, NormOfWideHeadsIsSlow) {
  const auto build = [](Case& c) { AddHeadNorms(c, {3, 2, 1, 264}, {}); };
  EXPECT_EQ(FaultsOf(GetParam(), build, {.slow_path = true}), "");
}

TEST_P(KernelsOnHeads, PartialRope) {
  for (const auto& sizes : {std::pair{2, 7}, {6, 24}, {16, 20}, {32, 64}}) {
    const auto build = [&sizes](Case& c) {
      const auto [rotated, size] = sizes;
      AddRope(c, {33, 3L * size}, 3, rotated, {}).set_head_size(size);
      AddRope(c, {33, 8L * size}, 3, rotated, {}).set_head_size(size);
      AddRope(c, {33, 8L * size}, 3, rotated, {.in_place = true}).set_head_size(size);
    };
    EXPECT_EQ(FaultsOf(GetParam(), build), "") << sizes.first << " of " << sizes.second;
  }
}

using RealHeads = GpuTest;

TEST_F(RealHeads, NormOfQwen3) {
  EXPECT_EQ(FaultsOf(pb::BF16, [](Case& c) { AddHeadNorms(c, {4096, 32, 8, 128}, {.in_place = true}); }), "");
}

}  // namespace
}  // namespace mplan
