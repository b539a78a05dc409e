#include <array>
#include <cmath>

#include "runtime/kernels/elementwise/cases.h"
#include "runtime/kernels/fp8/cases.h"
#include "runtime/kernels/norm/cases.h"
#include "runtime/kernels/rope/cases.h"
#include "tests/runtime/kernels/cuda/fixture.h"

namespace mplan {
namespace {

using Fp8Casts = GpuTest;

// One patch, a ragged tile, and several tiles.
constexpr std::array<Shape, 3> kShapes = {{{8, 8}, {48, 176}, {272, 400}}};

TEST_F(Fp8Casts, QuantizeGivesTheReferencesBits) {
  for (const pb::DType format : {pb::E4M3, pb::E5M2}) {
    Case c(pb::BF16);
    for (const Shape shape : kShapes) {
      for (const Layouts layouts : {Layouts{}, {.plain = false}, {.transposed = false}})
        AddQuantize(c, c.Normal(shape), format, layouts);
    }
    AddQuantize(c, c.Normal({3, 136}), format, {.transposed = false}).clear_amax();
    const TensorId tiny = c.Normal(pb::BF16, {16, 16}, 0, format == pb::E4M3 ? 1e-4F : 1e-8F);
    c.Set(tiny, 3, 5, -INFINITY);
    AddQuantize(c, tiny, format);
    EXPECT_EQ(Faults(*gpu_, c), "") << DTypeName(format);
  }
}

TEST_F(Fp8Casts, ANanStaysOneAndIsNotTheAmax) {
  Case c(pb::BF16);
  const TensorId x = c.Normal({8, 8});
  c.Set(x, 0, 0, NAN);
  c.Set(x, 7, 7, -96);
  const pb::Quantize& op = AddQuantize(c, x, pb::E4M3);
  const Image result = BoundCase(*gpu_, c).Run();
  EXPECT_TRUE(std::isnan(c.Values(result, op.out()).front()));
  EXPECT_EQ(c.First<float>(result, op.amax()), 96);
}

TEST_F(Fp8Casts, Transpose) {
  for (const Shape shape : kShapes)
    EXPECT_EQ(FaultsOf(pb::BF16, [&](Case& c) { AddTranspose(c, shape); }), "");
}

void ExpectFusionChangesNoBit(Device& gpu, const auto& add_producer) {
  Case c(pb::BF16);
  AddFusedAndApart(c, add_producer(c));
  EXPECT_EQ(FusionFaults(gpu, c), "");
}

TEST_F(Fp8Casts, FusedIntoTheirProducers) {
  for (const Shape shape : kShapes) {
    SCOPED_TRACE(shape.rows);
    ExpectFusionChangesNoBit(*gpu_, [&](Case& c) -> auto& { return AddNorm(c, shape, {}); });
    ExpectFusionChangesNoBit(
        *gpu_, [&](Case& c) -> auto& { return AddNorm(c, shape, {.addend = true, .layer_norm = true}); });
    for (const pb::Nonlinearity function : kNonlinearities) {
      SCOPED_TRACE(pb::Nonlinearity_Name(function));
      ExpectFusionChangesNoBit(*gpu_, [&](Case& c) -> auto& { return AddActivation(c, shape, function); });
      ExpectFusionChangesNoBit(
          *gpu_, [&](Case& c) -> auto& { return AddActivationBackward(c, shape, function, {}); });
    }
  }
}

TEST_F(Fp8Casts, FusedIntoTheGradientOfRope) {
  for (const Shape shape : kShapes) {
    for (const int size : {16, 80, 128}) {
      SCOPED_TRACE(size);
      ExpectFusionChangesNoBit(*gpu_, [&](Case& c) -> auto& {
        pb::Rope& op = AddRope(c, {shape.rows, 5L * size}, 3, size, {});
        op.set_inverse(true);
        return op;
      });
    }
  }
}

TEST_F(Fp8Casts, AnAmaxNeverFalls) {
  Case c(pb::BF16);
  const pb::Quantize& op = AddQuantize(c, c.Normal(kShapes.back()), pb::E4M3);
  c.Set(op.amax(), 0, 0, 100);
  EXPECT_EQ(c.First<float>(BoundCase(*gpu_, c).Run(), op.amax()), 100);
}

TEST_F(Fp8Casts, ScalesAreFilledAndUpdated) {
  Case c(pb::BF16);
  AddScales(c);
  EXPECT_EQ(Faults(*gpu_, c), "");
}

using Fp8Gemm = GpuTest;

// Hopper's FP8 tensor cores keep about 14 bits of a sum, so even an fp32 result is good to only 1e-3.
constexpr Expectation kShortAccumulator{.slack = 100};

// Overlapping the tensor group's transfers halves the rows, which can leave as few as eight.
TEST_F(Fp8Gemm, LinearLayers) {
  for (const GemmSize size : {GemmSize{8, 16, 16}, {16, 16, 16}, {48, 176, 80}, {512, 1024, 768}}) {
    Case c(pb::BF16);
    AddFp8Gemm(c, size, pb::E4M3, pb::BF16);
    AddFp8Gemm(c, size, pb::E4M3, pb::BF16, {.addend = true, .bias = true});
    AddFp8Gemm(c, size, pb::E5M2, pb::BF16, {.in_place = true, .addend = true});
    EXPECT_EQ(Faults(*gpu_, c), "") << size.rows;
    for (const bool accumulate : {false, true}) {
      Case gradient(pb::BF16);
      gradient.accumulate = accumulate;
      AddFp8Gemm(gradient, size, pb::E5M2, pb::F32);
      EXPECT_EQ(Faults(*gpu_, gradient, kShortAccumulator), "") << size.rows;
    }
  }
}

TEST_F(Fp8Gemm, AddsToABf16Gradient) {
  Case c(pb::BF16);
  c.accumulate = true;
  AddFp8Gemm(c, {48, 176, 80}, pb::E5M2, pb::BF16);
  EXPECT_EQ(Faults(*gpu_, c), "");
}

}  // namespace
}  // namespace mplan
