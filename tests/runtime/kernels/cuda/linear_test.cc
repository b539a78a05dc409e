#include <array>

#include "runtime/kernels/cuda/tensor_cores.h"
#include "runtime/kernels/fp8/cases.h"
#include "runtime/kernels/linear/cases.h"
#include "schema/fused_gemm.h"
#include "tests/runtime/kernels/cuda/fixture.h"

namespace mplan {
namespace {

// Tensor cores truncate as they accumulate, so long sums lose more than fp32 arithmetic does.
constexpr Expectation kLongSum{.slack = 4};

using Gemm = TypedGpuTest;
INSTANTIATE_TEST_SUITE_P(Small, Gemm, testing::Values(pb::F32, pb::BF16, pb::F16), TypeName);

void AddLinearLayer(Case& c, int64_t tokens, int64_t inputs, int64_t outputs) {
  const GemmSize forward{.rows = tokens, .cols = outputs, .depth = inputs, .transpose_b = true};
  AddGemm(c, forward, c.dtype, {.bias = !c.accumulate});
  AddGemm(c, {.rows = outputs, .cols = inputs, .depth = tokens, .transpose_a = true}, pb::F32);
  if (c.accumulate) return;
  AddGemm(c, forward, c.dtype, {.addend = true, .bias = true});
  AddGemm(c, {.rows = tokens, .cols = inputs, .depth = outputs}, c.dtype, {.in_place = true, .addend = true});
}

TEST_P(Gemm, LinearLayers) {
  for (const auto& [tokens, inputs, outputs] :
       {std::array<int64_t, 3>{1, 8, 8}, {7, 50, 151}, {136, 256, 72}, {136, 256, 1}}) {
    for (const bool accumulate : {false, true}) {
      Case c(GetParam());
      c.accumulate = accumulate;
      AddLinearLayer(c, tokens, inputs, outputs);
      EXPECT_EQ(Faults(*gpu_, c), "") << "accumulate " << accumulate;
    }
  }
}

TEST_P(Gemm, OuterProductAddsToItsOutput) {
  Case c(GetParam());
  c.accumulate = true;
  UseCustomGemms(c);
  AddGemm(c, {.rows = 33, .cols = 72, .depth = 1}, c.dtype);
  EXPECT_EQ(Faults(*gpu_, c), "");
}

// Our custom kernel competes only for the last size, and only 16 bits.
TEST_P(Gemm, WithSwiglu) {
  for (const GemmSize size : {GemmSize{7, 151, 50}, {136, 72, 256}}) {
    Case c(GetParam());
    AddSwigluGemm(c, size);
    AddSwigluGemmBackward(c, size, {.in_place = true});
    EXPECT_EQ(Faults(*gpu_, c), "") << size.rows;
  }
}

TEST_P(Gemm, ViewsWithoutAWorkspace) {
  for (const auto& [skew, gap] : {std::pair{1, 0}, {0, 3}, {8, 16}}) {
    Case c(GetParam());
    c.skew = skew;
    c.gap = gap;
    AddLinearLayer(c, 40, 64, 48);
    for (pb::Op& op : *c.program().mutable_blocks(0)->mutable_ops()) op.mutable_gemm()->clear_workspace();
    EXPECT_EQ(Faults(*gpu_, c), "") << "skew " << skew << ", gap " << gap;
  }
}

TEST_P(Gemm, OnlyTheBiasMisaligned) {
  for (const int64_t skew : {1, 2, 4}) {
    Case c(GetParam());
    pb::Gemm& op = AddGemm(c, {.rows = 128, .cols = 128, .depth = 64, .transpose_b = true}, c.dtype);
    c.skew = skew;
    op.set_bias(c.Normal({1, 128}));
    EXPECT_EQ(Faults(*gpu_, c), "") << skew;
  }
}

// A deep, narrow GEMM is the kind whose sum cuBLASLt splits.
TEST_P(Gemm, DeterministicModeRepeatsOnAnotherDevice) {
  Case c(GetParam());
  c.plan.mutable_training()->set_deterministic(true);
  const TensorId out =
      AddGemm(c, {.rows = 64, .cols = 64, .depth = 8192, .transpose_a = true}, pb::F32).out();
  EXPECT_EQ(Faults(*gpu_, c, kLongSum), "");
  const std::unique_ptr<Device> other = OpenGpu(0);
  EXPECT_TRUE(c.Values(BoundCase(*gpu_, c).Run(), out) == c.Values(BoundCase(*other, c).Run(), out));
}

using RealGemm = GpuTest;

TEST_F(RealGemm, Forward) {
  Case c(pb::BF16);
  AddGemm(c, {.rows = 4096, .cols = 4096, .depth = 11008, .transpose_b = true}, c.dtype, {.addend = true});
  EXPECT_EQ(Faults(*gpu_, c), "");
}

TEST_F(RealGemm, WithSwiglu) {
  Case c(pb::BF16);
  AddSwigluGemm(c, {.rows = 4096, .cols = 5632, .depth = 2048});
  AddSwigluGemmBackward(c, {.rows = 4096, .cols = 5632, .depth = 2048}, {.in_place = true});
  EXPECT_EQ(Faults(*gpu_, c), "");
}

TEST_F(RealGemm, WeightGradient) {
  Case c(pb::BF16);
  c.accumulate = true;
  AddGemm(c, {.rows = 4096, .cols = 11008, .depth = 4096, .transpose_a = true}, pb::F32);
  EXPECT_EQ(Faults(*gpu_, c, kLongSum), "");
}

// Hopper's dense GEMMs, bound directly: in a contest with cuBLASLt, these small shapes would lose.
class CustomGemm : public TypedGpuTest {
 protected:
  void SetUp() override {
    TypedGpuTest::SetUp();
    if (!IsSkipped() && gpu::BestTensorCores() != gpu::TensorCores::kHopper)
      GTEST_SKIP() << "These kernels are Hopper's.";
  }

  static Case NewCase() {
    Case c(GetParam());
    UseCustomGemms(c);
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
INSTANTIATE_TEST_SUITE_P(Small, CustomGemm, testing::Values(pb::BF16, pb::F16), TypeName);

// Less than a box, ragged on every side, and whole tiles.
constexpr std::array<GemmSize, 3> kFewTiles = {{{8, 8, 8}, {296, 328, 200}, {256, 512, 320}}};
// Several tiles for each block, over a band and a part of one. The first has fewer steps than slices.
constexpr std::array<GemmSize, 2> kManyTiles = {{{2600, 3400, 72}, {2600, 3400, 1240}}};

TEST_P(CustomGemm, SwigluInFewTiles) {
  for (const GemmSize size : kFewTiles) ExpectSwigluMatches(size);
  ExpectSwigluMatches({1, 136, 64});
}

TEST_P(CustomGemm, SwigluInManyTiles) {
  for (const GemmSize size : kManyTiles) ExpectSwigluMatches(size);
}

using CustomFp8Gemm = CustomGemm;
INSTANTIATE_TEST_SUITE_P(Small, CustomFp8Gemm, testing::Values(pb::BF16), TypeName);

TEST_P(CustomFp8Gemm, SwigluInFewTiles) {
  for (const GemmSize size : {GemmSize{16, 8, 16}, {304, 328, 208}, {256, 512, 384}}) {
    for (const Layouts layouts : {Layouts{}, {.plain = false}, {.transposed = false}}) {
      Case c = NewCase();
      AddFp8SwigluGemm(c, size, layouts);
      EXPECT_EQ(Fp8SwigluGemmFaults(*gpu_, c), "") << size.rows << layouts.plain << layouts.transposed;
    }
  }
}

TEST_P(CustomFp8Gemm, SwigluInManyTiles) {
  Case c = NewCase();
  AddFp8SwigluGemm(c, {2608, 3408, 1296});
  EXPECT_EQ(Fp8SwigluGemmFaults(*gpu_, c), "");
}

// A recomputation runs the activation alone, and must get what the forward pass had.
TEST_P(CustomGemm, SwigluHasTheBitsOfItsOwnKernel) {
  Case c = NewCase();
  const GemmSize size = kFewTiles[1];
  const pb::SwigluGemm& fused = AddSwigluGemm(c, size);
  pb::Activation& again = *c.AddOp().mutable_activation() = ActivationOf(fused);
  again.set_out(c.Poisoned({size.rows, size.cols}));
  c.bind = [this, custom = c.bind](const pb::Op& op, const Binding& binding) {
    return op.has_activation() ? gpu_->Bind(op, binding) : custom(op, binding);
  };
  const Image result = BoundCase(*gpu_, c).Run();
  EXPECT_TRUE(c.Values(result, fused.out()) == c.Values(result, again.out()));
}

}  // namespace
}  // namespace mplan
