#include <gtest/gtest.h>

#include <algorithm>

#include "tests/compiler/plans.h"

namespace mplan {
namespace {

// Whether the plan has fused forward products, and fused backward ones.
std::pair<bool, bool> Fused(const std::string& overrides) {
  const pb::Plan plan = TinyPlan(overrides);
  const auto has = [&plan](auto is_fused) {
    return std::ranges::any_of(plan.programs(0).blocks(), [is_fused](const pb::Block& block) {
      return std::ranges::any_of(block.ops(), is_fused);
    });
  };
  return {has(&pb::Op::has_swiglu_gemm), has(&pb::Op::has_swiglu_gemm_backward)};
}

TEST(FuseActivations, TakesPlainDenseProducts) {
  for (const char* overrides : {"", "train.recompute=full", "cluster.gpus_per_node=2 parallel.tensor=2"})
    EXPECT_EQ(Fused(overrides), std::pair(true, true)) << overrides;
}

TEST(FuseActivations, TakesOnlyTheForwardProductInFp8) {
  for (const std::string more : {"", " train.recompute=selective", " train.recompute=full"})
    EXPECT_EQ(Fused("train.precision=fp8" + more), std::pair(true, false)) << more;
}

TEST(FuseActivations, LeavesTheProductThatAddsABias) {
  EXPECT_EQ(Fused("model.bias=true"), std::pair(false, true));
}

TEST(FuseActivations, LeavesTheProductThatIsCutForItsTransfer) {
  EXPECT_EQ(Fused("cluster.gpus_per_node=2 parallel.tensor=2 parallel.tensor_overlap=true"),
            std::pair(false, true));
}

TEST(FuseActivations, LeavesWhatTheKernelCannotRun) {
  for (const char* overrides : {"cluster.gpu_fp8=false", "model.activation=gelu",
                                "train.precision=fp8 train.fp8_recipe=blockwise", "model.moe.experts=4"})
    EXPECT_EQ(Fused(overrides), std::pair(false, false)) << overrides;
}

}  // namespace
}  // namespace mplan
