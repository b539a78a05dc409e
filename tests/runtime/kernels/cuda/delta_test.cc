#include <gmock/gmock.h>

#include "runtime/kernels/delta/cases.h"
#include "tests/runtime/kernels/cuda/fixture.h"

namespace mplan {
namespace {

struct Trial {
  friend void PrintTo(const Trial& trial, std::ostream* out) { *out << trial.name; }

  std::string name;
  DeltaNetCase size;
  pb::DType type = pb::BF16;
  bool accumulate = false;
};

std::string TrialName(const testing::TestParamInfo<Trial>& info) { return info.param.name; }

class DeltaNet : public GpuTest, public testing::WithParamInterface<Trial> {};

TEST_P(DeltaNet, MatchesItsReference) {
  Case c(GetParam().type);
  c.accumulate = GetParam().accumulate;
  AddBothDeltaNets(c, GetParam().size);
  EXPECT_EQ(DeltaNetFaults(*gpu_, c), "");
  UseAmpereKernels(c);
  EXPECT_EQ(DeltaNetFaults(*gpu_, c), "") << "with Ampere's kernels";
}

INSTANTIATE_TEST_SUITE_P(Small, DeltaNet,
                         testing::Values(Trial{"FewTokens", {3, 5, 2, 8, 16, 8}},
                                         Trial{"OneChunk", {2, 64, 4, 4, 64}, pb::F16},
                                         Trial{"Ragged", {3, 201, 3, 9, 24, 72}},
                                         Trial{"Accumulating", {1, 130, 4, 8, 32}, pb::F16, true},
                                         Trial{"InShortDocuments", {2, 200, 2, 8, 32, 32, 3}},
                                         Trial{"InLongDocuments", {2, 640, 2, 8, 128, 128, 200}, pb::F16},
                                         Trial{"TwoTaps", {2, 100, 4, 8, 32, 32, 40, 2}},
                                         Trial{"HardlyForgetting", {1, 1024, 4, 8, 64, 64, 0, 4, -9}},
                                         Trial{"QuicklyForgetting", {1, 256, 4, 16, 64, 64, 0, 4, 2}}),
                         TrialName);

INSTANTIATE_TEST_SUITE_P(Real, DeltaNet,
                         testing::Values(Trial{"Qwen3Next", {1, 4096, 16, 32, 128, 128, 1170}}), TrialName);

using DeltaNetFallback = GpuTest;

TEST_F(DeltaNetFallback, ServesWhatTheFastKernelsCannot) {
  // Each name is a part of the reason.
  for (const Trial& trial :
       {Trial{"fp32", {2, 80, 2, 4, 16, 8, 35}, pb::F32}, Trial{"head sizes", {1, 9, 1, 1, 12}},
        Trial{"head sizes", {1, 9, 1, 1, 8, 136}}, Trial{"convolution", {1, 9, 1, 1, 8, 8, 0, 5}}}) {
    Case c(trial.type);
    AddBothDeltaNets(c, trial.size);
    EXPECT_THAT(BoundCase(*gpu_, c).Fallbacks(), testing::Each(testing::HasSubstr(trial.name)));
    EXPECT_EQ(Faults(*gpu_, c, {.fallback = true}), "") << trial.name;
  }
}

}  // namespace
}  // namespace mplan
