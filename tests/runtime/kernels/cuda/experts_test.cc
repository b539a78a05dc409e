// The kernels of a mixture of experts against their reference kernels.
#include <gmock/gmock.h>

#include <array>
#include <cmath>

#include "runtime/kernels/elementwise/cases.h"
#include "runtime/kernels/experts/cases.h"
#include "runtime/kernels/fp8/block_cases.h"
#include "runtime/kernels/routing/cases.h"
#include "tests/runtime/kernels/cuda/fixture.h"

namespace mplan {
namespace {

// ---- Routing ----

// Tiny, ragged, several runs of pairs, shared sequences, and the most experts.
constexpr std::array<RouterSize, 7> kRouters = {{{1, 1, 1, 1},
                                                 {3, 7, 5, 5},
                                                 {2, 700, 16, 2},
                                                 {3, 50, 33, 3, 3},
                                                 {2, 300, 70, 16, 2},
                                                 {1, 9, 512, 32},
                                                 {2, 40, 4096, 2}}};

using Routing = TypedGpuTest;
INSTANTIATE_TEST_SUITE_P(Experts, Routing, testing::Values(pb::F32, pb::BF16, pb::F16), TypeName);

TEST_P(Routing, TopK) {
  for (const RouterSize& size : kRouters) {
    Case c(GetParam());
    AddTopK(c, size);
    AddTopK(c, size, {.bias = true});
    EXPECT_EQ(Faults(*gpu_, c), "") << size.experts << " experts";
  }
}

TEST_P(Routing, GateAndItsGradient) {
  for (const RouterSize& size : kRouters) {
    Case c(GetParam());
    for (const bool softmax_first : {false, true}) {
      AddGate(c, size, {.bias = softmax_first}).set_softmax_first(softmax_first);
      AddGateBackward(c, size, {.bias = !softmax_first}).set_softmax_first(softmax_first);
    }
    AddGate(c, size).clear_losses();
    EXPECT_EQ(Faults(*gpu_, c), "") << size.experts << " experts";
  }
}

using ExpertSort = GpuTest;

TEST_F(ExpertSort, TiesGoToTheLowestIndexAndNanIsWorst) {
  Case c(pb::F32);
  const pb::TopK& op = AddTopK(c, {.seq_length = 4, .experts = 40, .top_k = 3});
  for (int expert = 0; expert < 40; ++expert) {
    c.Set(op.logits(), 0, expert, expert % 2 == 0 ? -0.0 : 0.0);
    c.Set(op.logits(), 1, expert, NAN);
    c.Set(op.logits(), 2, expert, expert == 35 ? -1e30 : expert % 2 == 0 ? NAN : -INFINITY);
    c.Set(op.logits(), 3, expert, expert % 16 == 7 ? INFINITY : 1.0);
  }
  EXPECT_THAT(c.Values(BoundCase(*gpu_, c).Run(), op.choices()),
              testing::ElementsAre(0, 1, 2, 0, 1, 2, 35, 0, 1, 7, 23, 39));
}

class SortByExpert : public GpuTest, public testing::WithParamInterface<RouterSize> {};
INSTANTIATE_TEST_SUITE_P(Experts, SortByExpert, testing::ValuesIn(kRouters),
                         [](const auto& test) { return "Among" + std::to_string(test.param.experts); });

TEST_P(SortByExpert, WithAndWithoutACapacity) {
  const RouterSize size = GetParam();
  for (const bool accumulate : {false, true}) {
    Case c(pb::F32);
    c.accumulate = accumulate;
    for (const int64_t popular : {size.experts, size.top_k}) {
      AddSortByExpert(c, size, popular);
      AddSortByExpert(c, size, popular).set_capacity(1 + size.seq_length * size.top_k / size.experts);
    }
    AddSortByExpert(c, size).clear_load();
    EXPECT_EQ(Faults(*gpu_, c), "") << "accumulate " << accumulate;
  }
}

TEST_F(ExpertSort, LargerRoutersTakeTheFallback) {
  for (const RouterSize size : {RouterSize{1, 4, 4097, 2}, RouterSize{1, 4, 64, 33}})
    EXPECT_EQ(FaultsOf(pb::F32, [size](Case& c) { AddSortByExpert(c, size); }, {.fallback = true}), "");
}

// ---- Rows ----

using Rows = TypedGpuTest;
INSTANTIATE_TEST_SUITE_P(Experts, Rows, testing::Values(pb::F32, pb::BF16, pb::F16), TypeName);

TEST_P(Rows, PermuteAndUnpermute) {
  for (const PairsSize size : {PairsSize{{1, 2}, 1},
                               {{7, 50}, 3, 5},
                               {{33, 1160}, 2, 0, 2},
                               {{5, 1027}, 16, 9, 3},
                               {{300, 24}, 2, 100},
                               {{4, 64}, 2, 8}}) {
    for (const int64_t skew : {0, 1}) {
      Case c(GetParam());
      c.skew = skew;
      AddPermute(c, size);
      AddUnpermute(c, size);
      AddUnpermute(c, size, {.addend = true}).clear_weights();
      AddUnpermute(c, size, {.in_place = true, .addend = true});
      AddUnpermuteBackward(c, size);
      EXPECT_EQ(Faults(*gpu_, c), "") << "skew " << skew;
    }
  }
}

TEST_P(Rows, Regroup) {
  for (const ArrivalsSize size : {ArrivalsSize{1, 1, 3}, {2, 5, 0}, {3, 7, 4}, {70, 3, 1}, {2, 512, 1}}) {
    for (const int member : {0, 2}) {
      Case c(GetParam());
      c.Join(pb::EXPERT, member, 3);
      AddExpertOffsets(c, size);
      AddRegroup(c, size, member == 0 ? 1032 : 13);
      AddRegroup(c, size, member == 0 ? 1027 : 16).set_inverse(true);
      EXPECT_EQ(Faults(*gpu_, c), "") << size.senders << " senders";
    }
  }
}

TEST_P(Rows, ActivationsOfTheUsedRows) {
  for (const auto& [shape, used] : {std::pair{Shape{9, 50}, 0}, {{9, 50}, 9}, {{70, 64}, 33}}) {
    Case c(GetParam());
    for (const pb::Nonlinearity function : kNonlinearities) {
      LimitRows(c, AddActivation(c, shape, function), used);
      LimitRows(c, AddActivationBackward(c, shape, function, {.in_place = true}), used);
    }
    EXPECT_EQ(Faults(*gpu_, c), "") << used << " rows";
  }
}

// ---- Grouped GEMMs ----

class Grouped : public TypedGpuTest {
 protected:
  void ExpectMatch(GroupedSize size, bool bias = true) {
    for (const bool for_ampere : {false, true}) {
      for (const bool accumulate : {false, true}) {
        Case c(GetParam());
        c.accumulate = accumulate;
        if (for_ampere) UseAmpereKernels(c);
        for (const int64_t tokens : {0, 77}) {
          size.tokens = tokens;
          AddGroupedLayer(c, size, {.bias = bias && !accumulate});
          if (accumulate) AddGroupedWeightGradient(c, size, {.bias = bias});
          AddGroupedSwigluGemm(c, size);
          AddGroupedSwigluGemmBackward(c, size);
        }
        EXPECT_EQ(GroupedFaults(*gpu_, c), "")
            << "for Ampere " << for_ampere << ", accumulate " << accumulate;
      }
    }
  }
};
INSTANTIATE_TEST_SUITE_P(Experts, Grouped, testing::Values(pb::BF16, pb::F16), TypeName);

TEST_P(Grouped, OneRow) { ExpectMatch({{1}, 8, 8}); }
TEST_P(Grouped, NoRows) { ExpectMatch({{0, 0}, 24, 16, 5}); }
TEST_P(Grouped, RaggedAndEmptyGroups) { ExpectMatch({{0, 3, 145, 0, 0, 64, 1, 301, 0}, 136, 264, 70}); }
TEST_P(Grouped, EverythingInOneGroup) { ExpectMatch({{0, 0, 1200, 0}, 392, 72, 1}); }
TEST_P(Grouped, ManyGroups) { ExpectMatch({RandomGroups(512, 900), 16, 8, 3}, /*bias=*/false); }

TEST_P(Grouped, AnInfiniteRowStaysInItsGroup) {
  for (const bool for_ampere : {false, true}) {
    Case c(GetParam());
    if (for_ampere) UseAmpereKernels(c);
    const pb::GroupedWeightGradient& op = AddGroupedWeightGradient(c, {{5, 1, 70}, 16, 8});
    for (const TensorId id : {op.x(), op.d_out()}) c.Set(id, 5, 0, INFINITY);
    const std::vector<float> sums = c.Values(BoundCase(*gpu_, c).Run(), op.d_matrices());
    for (int i = 0; i < std::ssize(sums); ++i) {
      const bool touched = i / 128 == 1 && (i % 128 < 16 || i % 16 == 0);
      ASSERT_EQ(std::isfinite(sums[i]), !touched) << "element " << i;
    }
  }
}

using ExpertGemms = GpuTest;

TEST_F(ExpertGemms, OtherTypesWidthsAndAddressesTakeTheFallback) {
  for (const auto& [type, inputs, skew] : {std::tuple{pb::F32, 16, 0}, {pb::BF16, 12, 0}, {pb::F16, 16, 1}}) {
    Case c(type);
    c.skew = skew;
    AddGroupedLayer(c, {{3, 0, 9}, inputs, 8, 2}, {.bias = true});
    EXPECT_EQ(Faults(*gpu_, c, {.fallback = true}), "");
  }
}

// ---- Full size ----

class RealExperts : public GpuTest {
 protected:
  // Tensor cores truncate as they accumulate, so long sums lose more than fp32 arithmetic does.
  static constexpr Expectation kLongSum{.slack = 4};

  void ExpectMatchingLayer(pb::DType type, const GroupedSize& size, Options options,
                           bool for_ampere = false) {
    Case c(type);
    if (for_ampere) UseAmpereKernels(c);
    AddGroupedGemm(c, size, options);
    AddGroupedGemmBackward(c, size);
    EXPECT_EQ(Faults(*gpu_, c), "");
  }

  void ExpectMatchingGradient(pb::DType type, const GroupedSize& size, Options options,
                              bool for_ampere = false) {
    Case c(type);
    if (for_ampere) UseAmpereKernels(c);
    c.accumulate = true;
    AddGroupedWeightGradient(c, size, options);
    EXPECT_EQ(Faults(*gpu_, c, kLongSum), "");
  }
};

TEST_F(RealExperts, Routing) {
  for (const RouterSize size : {RouterSize{32, 1024, 16, 2}, {2, 1024, 512, 2}, {1, 32768, 64, 8}}) {
    Case c(pb::BF16);
    AddTopK(c, size, {.bias = true});
    AddSortByExpert(c, size);
    AddSortByExpert(c, size).set_capacity(size.seq_length * size.top_k / size.experts);
    AddGate(c, size);
    AddGateBackward(c, size);
    EXPECT_EQ(Faults(*gpu_, c), "") << size.experts << " experts";
  }
}

TEST_F(RealExperts, PermuteAndUnpermute) {
  Case c(pb::BF16);
  const PairsSize size{{2048, 4096}, 2};
  AddPermute(c, size);
  AddUnpermute(c, size, {.in_place = true, .addend = true});
  AddUnpermuteBackward(c, size);
  EXPECT_EQ(Faults(*gpu_, c), "");
}

// More rows are used than the blocks take in one pass.
TEST_F(RealExperts, ArrivedRows) {
  Case c(pb::F16);
  c.Join(pb::EXPERT, 5, 32);
  AddRegroup(c, {32, 16, 256}, 64);
  LimitRows(c, AddActivation(c, {8192, 2048}, pb::GELU_TANH), 7001);
  LimitRows(c, AddActivationBackward(c, {8192, 2048}, pb::GELU_TANH, {}), 7001);
  EXPECT_EQ(Faults(*gpu_, c), "");
}

GroupedSize SixteenExperts(int64_t tokens = 0) {
  return {RandomGroups(16, 4096, 8), 1024, 2048, 500, tokens};
}
GroupedSize MixtralExperts() { return {{700, 333}, 14336, 4096}; }

TEST_F(RealExperts, SixteenLayers) { ExpectMatchingLayer(pb::F16, SixteenExperts(), {.bias = true}); }
TEST_F(RealExperts, SixteenGradients) { ExpectMatchingGradient(pb::F16, SixteenExperts(), {.bias = true}); }
TEST_F(RealExperts, SixteenLayersForAmpere) {
  ExpectMatchingLayer(pb::BF16, SixteenExperts(2048), {}, /*for_ampere=*/true);
}
TEST_F(RealExperts, SixteenGradientsForAmpere) {
  ExpectMatchingGradient(pb::BF16, SixteenExperts(2048), {}, /*for_ampere=*/true);
}
TEST_F(RealExperts, GatheredAndFused) {
  Case c(pb::BF16);
  c.accumulate = true;
  const GroupedSize size = {RandomGroups(40, 20000, 8), 1024, 768, 500, 3000};
  AddGroupedSwigluGemm(c, size);
  AddGroupedSwigluGemmBackward(c, size);
  EXPECT_EQ(GroupedFaults(*gpu_, c), "");
  ExpectMatchingGradient(pb::BF16, size, {});
  ExpectMatchingGradient(pb::BF16, SixteenExperts(2048), {});
}

TEST_F(RealExperts, InFp8) {
  if (!CanRun({.needs = KernelCheck::Needs::kHopper})) GTEST_SKIP() << "needs a Hopper GPU";
  const GroupedSize size = {RandomGroups(24, 12000, 8), 1024, 768, 500, 3008};
  for (const bool blockwise : {false, true}) {
    Case c(pb::BF16);
    c.accumulate = true;
    for (const bool of_gradient : {false, true}) AddFp8GroupedGemm(c, size, {blockwise, of_gradient});
    AddFp8GroupedWeightGradient(c, size, blockwise);
    if (blockwise) AddBlockwiseGemm(c, {4096, 1024}, 2560);
    if (blockwise) AddBlockwiseWeightGradient(c, {1024, 2048}, 2560, pb::BF16);
    EXPECT_EQ(Fp8GemmFaults(*gpu_, c), "") << "blockwise " << blockwise;
  }
}

TEST_F(RealExperts, MixtralLayers) { ExpectMatchingLayer(pb::BF16, MixtralExperts(), {}); }
TEST_F(RealExperts, MixtralGradients) { ExpectMatchingGradient(pb::BF16, MixtralExperts(), {}); }

}  // namespace
}  // namespace mplan
