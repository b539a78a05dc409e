#include "schema/seen_keys.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "tests/compiler/plans.h"

namespace mplan {
namespace {

TEST(BatchFlops, AreThoseOfSequencesAsShortAsTheDocuments) {
  const std::string model = "model.window=3 model.layer_types=sliding_attention,full_attention ";
  const double expected = TinyPlan(model + "model.seq_length=4").training().flops_per_token();
  // Two samples of 16 tokens, each with one more for its labels.
  std::vector<int32_t> samples(34, 1);
  for (const int end : {3, 7, 11, 20, 24, 28, 32}) samples[end] = 7;
  for (const char* layout :
       {"", "data.documents.mean_length=9 train.recompute=full train.eval_steps=1",
        "cluster.gpus_per_node=8 parallel.tensor=2 parallel.context=2 parallel.context_inner=2 "
        "parallel.pipeline=2"}) {
    const BatchFlops flops(
        TinyPlan(model + "data.documents.end_token=7 data.documents.reset_attention=true " + layout));
    EXPECT_NEAR(flops.PerToken(samples), expected, 1e-9 * expected) << layout;
  }
}

TEST(BatchFlops, AreThePlansWhereAttentionCrossesDocuments) {
  const pb::Plan plan = TinyPlan("data.documents.end_token=7 data.documents.mask_end_loss=true");
  EXPECT_EQ(BatchFlops(plan).PerToken(std::vector<int32_t>(17, 7)), plan.training().flops_per_token());
}

}  // namespace
}  // namespace mplan
