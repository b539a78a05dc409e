#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <string>
#include <utility>

#include "schema/fused_gemm.h"
#include "schema/measurement.h"
#include "schema/work.h"
#include "tests/compiler/plans.h"
#include "tests/schema/ops.h"

namespace mplan {
namespace {

using Kind = std::pair<KernelShape, std::string>;

std::set<Kind> KindsOf(const std::string& overrides) {
  pb::Plan plan = TinyPlan(overrides);
  std::set<Kind> kinds;
  ForEachOp(plan, [&](const pb::Program& program, const pb::Op& whole) {
    // A fused GEMM is predicted from its parts.
    const auto parts = PartsOf(whole);
    for (const pb::Op& op : parts ? std::vector{parts->gemm, parts->activation} : std::vector{whole}) {
      for (const bool accumulates : {false, true})
        kinds.emplace(ShapeOf(plan, program, op, accumulates), FlavourOf(plan, program, op, accumulates));
    }
  });
  return kinds;
}

// The lines are from a profile that an earlier release wrote, and the model is that of its probe.
void ExpectLinesDescribeOps(const std::string& overrides, const std::vector<std::string>& lines) {
  const std::set<Kind> kinds = KindsOf(
      "model.layers=1 model.hidden=48 model.heads=2 model.ffn_hidden=96 model.vocab=128 "
      "model.seq_length=32 train.micro_batch=2 train.global_batch=8 " +
      overrides);
  for (const std::string& line : lines) {
    const KernelTime time = ParseKernelTime(line).value();
    EXPECT_TRUE(kinds.contains({time.shape, time.flavour})) << line;
  }
}

TEST(StoredProfile, DescribesExperts) {
  ExpectLinesDescribeOps("model.moe.experts=4 model.moe.top_k=2 model.moe.balance_loss=0.01",
                         {
                             "assign_rows bf16 load 1 64 2 0 1628 34.3182",
                             "choose_experts bf16 plain 1 64 4 0 2048 18.0422",
                             "combine bf16 plain 1 128 48 0 18944 21.3871",
                             "gate bf16 losses 1 64 4 0 3104 551.389",
                             "gate_backward bf16 plain 1 64 4 0 3360 398.058",
                             "grouped_gemm bf16 plain 4 32 48 96 73748 1498.19",
                             "grouped_gemm bf16 backward 4 32 48 192 135188 1838.47",
                             "attention bf16 plain 4 32 32 24 25088 162.515",
                             "attention_backward bf16 plain 4 32 32 24 49664 467.388",
                         });
  // Only for an all-to-all are the rows sorted by a pass of their own.
  ExpectLinesDescribeOps(
      "model.moe.experts=8 cluster.gpus_per_node=2 parallel.expert=2 parallel.expert_dispatch=all-to-all",
      {
          "grouped_weight_gradient bf16 plain 4 48 96 32 110612 120.609",
          "grouped_weight_gradient bf16 add 4 48 96 32 184340 913.147",
          "permute bf16 plain 1 64 48 0 18944 15.7715",
      });
  // Only with biases do the tokens' weights come last.
  ExpectLinesDescribeOps("model.moe.experts=4 model.moe.top_k=2 model.bias=true cluster.gpu_arch=ampere",
                         {
                             "activation bf16 out+used_rows 1 128 192 0 73732 14.1786",
                             "activation_backward bf16 used_rows 1 128 192 0 122884 26.0711",
                             "combine bf16 weights+addend 1 128 48 0 25600 23.1582",
                             "combine_backward bf16 plain 1 128 48 0 32256 28.05",
                         });
}

TEST(StoredProfile, DescribesFp8) {
  ExpectLinesDescribeOps("train.precision=fp8",
                         {
                             "activation bf16 out+unit+maximum+transposed 1 64 192 0 36876 73.6024",
                             "activation_backward bf16 unit+maximum+transposed 1 64 192 0 61452 114.821",
                             "norm bf16 unit+maximum 1 64 48 0 9836 66.3883",
                             "quantize bf16 maximum+out+transposed 1 48 48 0 9228 29.3689",
                             "gemm fp8 transpose_b+fast_sums 1 64 144 48 28424 86.9385",
                             "gemm fp8 transpose_b+to_fp32+add 1 48 48 64 24584 43.6898",
                             "transpose bf16 plain 1 64 48 0 6144 6.68917",
                             "update_scales bf16 plain 1 12 4 0 384 3.91569",
                         });
}

TEST(StoredProfile, DescribesBiasesAndDropout) {
  ExpectLinesDescribeOps(
      "model.ffn_hidden=192 model.vocab=256 model.seq_length=48 train.micro_batch=1 model.norm=layernorm "
      "model.activation=gelu_tanh model.position=learned model.bias=true model.tie_embeddings=true "
      "model.hidden_dropout=0.1 model.attention_dropout=0.1",
      {
          "add bf16 token_ids 1 48 48 0 9600 23.7927",
          "attention bf16 token_ids 2 48 48 24 19200 407.08",
          "attention_backward bf16 token_ids 2 48 48 24 37632 417.382",
          "norm bf16 token_ids+residual+sum+shift 1 48 48 0 19392 122.401",
          "norm_backward bf16 addend+d_shift 1 48 48 0 19296 70.3925",
          "activation bf16 out+gelu_tanh 1 48 192 0 36864 54.9018",
          "embed bf16 addend 1 48 1 0 9408 32.0964",
      });
}

TEST(StoredProfile, KeepsTheWordsOfLayoutsAndOfTheQkNorm) {
  std::set<std::string> words;
  for (const auto& [shape, flavour] :
       KindsOf("cluster.gpus_per_node=2 parallel.context=2 model.kv_heads=2 model.qk_norm=true "
               "model.moe.experts=4 parallel.expert=2 parallel.expert_dispatch=all-to-all"))
    words.insert(shape.op + " " + flavour);
  EXPECT_THAT(words, testing::IsSupersetOf(
                         {"attention kv", "attention_backward kv+d_kv+shared_kv", "exchange_rows plain",
                          "regroup plain", "collective all_gather+cp", "head_norm query_gain+key_gain",
                          "head_norm_backward query_gain+key_gain+d_query_gain+d_key_gain"}));
}

// The tiny model has 16 tokens, and four heads of 8.
class AttentionWork : public testing::Test {
 protected:
  pb::AttentionShape& forward() { return *FirstOp(plan_, "attention").mutable_attention()->mutable_shape(); }
  pb::AttentionShape& backward() {
    return *FirstOp(plan_, "attention_backward").mutable_attention_backward()->mutable_shape();
  }
  double Flops(std::string_view kind) {
    return WorkOf(plan_, plan_.programs(0), FirstOp(plan_, kind), /*accumulates=*/false).flops;
  }

 private:
  pb::Plan plan_ = TinyPlan();
};

TEST_F(AttentionWork, AQuerySeesHalfTheKeys) {
  EXPECT_EQ(Flops("attention"), 2 * 16 * 4 * 8 * (8 + 8));
  EXPECT_EQ(Flops("attention_backward"), 2.5 * Flops("attention"));
}

TEST_F(AttentionWork, AWindowLeavesItFewer) {
  const double full = Flops("attention");
  forward().set_window(4);
  EXPECT_EQ(Flops("attention"), full * 3.5 / 8);
  forward().set_window(100);
  EXPECT_EQ(Flops("attention"), full);
}

TEST_F(AttentionWork, ValuesHaveTheirOwnSize) {
  forward().set_v_size(4);
  backward().set_v_size(4);
  EXPECT_EQ(Flops("attention"), 2 * 16 * 4 * 8 * (8 + 4));
  EXPECT_EQ(Flops("attention_backward"), 2 * 16 * 4 * 8 * (3 * 8 + 2 * 4));
}

}  // namespace
}  // namespace mplan
