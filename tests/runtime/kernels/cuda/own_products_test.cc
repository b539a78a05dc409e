// Hopper's dense products, bound directly: in a contest with cuBLASLt, these small shapes would lose.
#include <array>

#include "runtime/kernels/cuda/grouped.h"
#include "schema/products.h"
#include "tests/runtime/kernels/cuda/fixture.h"

namespace mplan {
namespace {

class OwnProduct : public TypedGpuTest {
 protected:
  void SetUp() override {
    TypedGpuTest::SetUp();
    if (!IsSkipped() && gpu::BestGroupedKernels() != gpu::GroupedKernels::kHopper)
      GTEST_SKIP() << "These kernels are Hopper's.";
  }

  static Case NewCase() {
    Case c(GetParam());
    c.own_products = true;
    return c;
  }

  void ExpectSwigluMatches(GemmSize size) {
    Case c = NewCase();
    AddSwigluGemm(c, size);
    AddSwigluGemmBackward(c, size, {});
    AddSwigluGemmBackward(c, size, {.in_place = true});
    EXPECT_EQ(Faults(*gpu_, c), "") << size.rows << " x " << size.cols << " x " << size.depth;
  }
};
INSTANTIATE_TEST_SUITE_P(Small, OwnProduct, testing::Values(pb::BF16, pb::F16), TypeName);

// Less than a box, ragged on every side, and whole tiles.
constexpr std::array<GemmSize, 3> kFewTiles = {{{8, 8, 8}, {296, 328, 200}, {256, 512, 320}}};
// Several tiles for each block, over a band and a part of one. The first has fewer steps than slices.
constexpr std::array<GemmSize, 2> kManyTiles = {{{2600, 3400, 72}, {2600, 3400, 1240}}};

TEST_P(OwnProduct, SwigluInFewTiles) {
  for (const GemmSize size : kFewTiles) ExpectSwigluMatches(size);
  ExpectSwigluMatches({1, 136, 64});
}

TEST_P(OwnProduct, SwigluInManyTiles) {
  for (const GemmSize size : kManyTiles) ExpectSwigluMatches(size);
}

// A recomputation runs the activation alone, and must get what the forward pass had.
TEST_P(OwnProduct, SwigluHasTheBitsOfItsOwnKernel) {
  Case c = NewCase();
  const GemmSize size = kFewTiles[1];
  const pb::SwigluGemm& fused = AddSwigluGemm(c, size);
  pb::Activation& again = *c.AddOp().mutable_activation() = ActivationOf(fused);
  again.set_out(c.Poisoned({size.rows, size.cols}));
  const Image result = BoundCase(*gpu_, c).Run();
  EXPECT_TRUE(c.Values(result, fused.out()) == c.Values(result, again.out()));
}

}  // namespace
}  // namespace mplan
