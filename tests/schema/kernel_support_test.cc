#include "schema/kernel_support.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "schema/attention_kernels.h"
#include "tests/compiler/plans.h"
#include "tests/schema/ops.h"

namespace mplan {
namespace {

using testing::HasSubstr;

std::string ReasonOf(pb::Plan& plan, std::string_view kind) {
  return FallbackReason(plan, plan.programs(0), FirstOp(plan, kind));
}

TEST(KernelSupport, UsualPlansHaveNoFallback) {
  for (const char* layout :
       {"", "model.ffn_hidden=64 train.precision=fp8", "model.qk_norm=true train.deterministic=true",
        "cluster.gpus_per_node=8 parallel.tensor=2 parallel.context=2 parallel.pipeline=2",
        "cluster.gpus_per_node=2 parallel.context=2 model.attention_dropout=0.1",
        ("cluster.gpus_per_node=2 parallel.context=2 data.documents.end_token=7 "
         "data.documents.reset_attention=true"),
        "model.seq_length=12 data.documents.end_token=7 data.documents.reset_attention=true",
        "cluster.gpus_per_node=2 model.moe.experts=4 model.bias=true parallel.expert=2"}) {
    pb::Plan plan = TinyPlan(layout);
    ForEachOp(plan, [&](const pb::Program& program, const pb::Op& op) {
      EXPECT_EQ(FallbackReason(plan, program, op), "") << op.name() << " in " << layout;
    });
    EXPECT_EQ(FallbackBytes(plan), 0) << layout;
  }
}

TEST(KernelSupport, AConfigBeyondALimitFallsBackAndReserves) {
  struct Case {
    const char* overrides;
    const char* kind;
    const char* reason;
  };
  for (const Case& test :
       {Case{"train.precision=fp32", "attention", "no fp32 attention"},
        Case{"model.head_size=12", "attention_backward", "multiple of 8, not 12"},
        Case{"model.head_size=264", "attention", "at most 256, not 264"},
        Case{"model.hidden=16392 model.head_size=8", "norm", "at most 16384 columns, not 16392"},
        Case{"model.qk_norm=true model.head_size=264", "head_norm", "at most 256 columns, not 264"},
        Case{"model.moe.experts=4 model.ffn_hidden=20", "grouped_weight_gradient", "multiples of 8"}}) {
    pb::Plan plan = TinyPlan(test.overrides);
    EXPECT_THAT(ReasonOf(plan, test.kind), HasSubstr(test.reason));
    EXPECT_GT(FallbackBytes(plan), 0) << test.overrides;
  }
}

TEST(KernelSupport, TheReserveHoldsSevenMatricesOfScores) {
  // Four heads of 16 x 16 scores in fp32.
  EXPECT_EQ(FallbackBytes(TinyPlan("train.precision=fp32")), 7 * 4 * 16 * 16 * 4);
}

TEST(KernelSupport, FlashAttentionTakesTheHeadsThatCudnnLacksOnAGpu) {
  pb::Plan plan = TinyPlan("model.head_size=192");
  const AttentionProblem problem = {FirstOp(plan, "attention").attention().shape(), 16, 16};
  for (const pb::Target::Architecture architecture :
       {pb::Target::AMPERE, pb::Target::ADA, pb::Target::HOPPER, pb::Target::BLACKWELL}) {
    plan.mutable_target()->set_architecture(architecture);
    EXPECT_EQ(ReasonOf(plan, "attention"), "");
    EXPECT_EQ(TakesCudnn(plan, problem), architecture == pb::Target::HOPPER);
  }
}

TEST(KernelSupport, NoAttentionHoldsAnythingOfTheLengthSquared) {
  for (const char* overrides : {"", "train.deterministic=true"}) {
    pb::Plan plan = TinyPlan(overrides);
    const pb::AttentionShape& shape = FirstOp(plan, "attention").attention().shape();
    for (const bool within_documents : {false, true}) {
      const auto bytes_at = [&](int64_t length) {
        return AttentionWorkspaceBytes(plan, {shape, length, length, within_documents}, /*backward=*/true);
      };
      EXPECT_LE(bytes_at(1 << 20), 4 * bytes_at(1 << 18)) << overrides;
    }
  }
}

TEST(KernelSupport, AttentionFallsBackInBothDirectionsOrNeither) {
  pb::Plan plan = TinyPlan();
  TensorOf(plan, FirstOp(plan, "attention_backward").attention_backward().d_q()).set_offset(2);
  EXPECT_THAT(ReasonOf(plan, "attention_backward"), HasSubstr("aligned"));
  EXPECT_EQ(ReasonOf(plan, "attention"), ReasonOf(plan, "attention_backward"));
}

TEST(KernelSupport, AlignmentMustHoldForEveryMemberAndSlot) {
  const pb::Plan good = TinyPlan("cluster.gpus_per_node=4 parallel.tensor=2 parallel.pipeline=2");
  pb::Plan plan = good;
  ASSERT_EQ(ReasonOf(plan, "attention"), "");
  pb::Tensor& keys = TensorOf(plan, FirstOp(plan, "attention").attention().k());
  keys.set_shift_axis(pb::TENSOR);
  keys.set_shift_bytes(8);
  EXPECT_THAT(ReasonOf(plan, "attention"), HasSubstr("aligned to 16 bytes"));

  plan = good;
  ASSERT_GT(plan.programs(0).slots(), 1);
  plan.mutable_programs(0)->set_slot_bytes(plan.programs(0).slot_bytes() + 8);
  EXPECT_THAT(ReasonOf(plan, "attention"), HasSubstr("aligned to 16 bytes"));
}

}  // namespace
}  // namespace mplan
