// The ops that cuBLASLt and cuDNN run.
#include <gmock/gmock.h>

#include <array>

#include "runtime/kernels/cuda/sdpa.h"
#include "tests/runtime/kernels/cuda/fixture.h"

namespace mplan {
namespace {

using testing::Each;
using testing::HasSubstr;

// ---- Gemm ----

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
       {std::array<int64_t, 3>{1, 8, 8}, {7, 50, 151}, {136, 256, 72}}) {
    for (const bool accumulate : {false, true}) {
      Case c(GetParam());
      c.accumulate = accumulate;
      AddLinearLayer(c, tokens, inputs, outputs);
      EXPECT_EQ(Faults(*gpu_, c), "") << "accumulate " << accumulate;
    }
  }
}

// Our own kernel competes only for the last size, and only 16 bits.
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

// A deep, narrow product is the kind whose sum cuBLASLt splits.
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

// ---- Attention ----

// cuDNN rounds the softmax and its gradient to 16 bits on their way to the next product.
constexpr double kAttentionSlack = 3;

struct AttentionCase {
  std::string name;
  AttentionSize size;
  pb::DType type = pb::BF16;
  bool deterministic = false;
  int member = 0;  // On the context axis, whose size is keys / queries.

  friend void PrintTo(const AttentionCase& test, std::ostream* out) { *out << test.name; }
};

std::string CaseName(const testing::TestParamInfo<AttentionCase>& info) { return info.param.name; }

class Attention : public GpuTest, public testing::WithParamInterface<AttentionCase> {};

TEST_P(Attention, MatchesItsTwin) {
  const AttentionCase& test = GetParam();
  const auto members = static_cast<int>(test.size.keys / test.size.queries);
  Case c(test.type);
  c.Join(pb::CONTEXT, test.member, members);
  c.plan.mutable_training()->set_deterministic(test.deterministic);
  const TensorId stats = AddAttentionBackward(c, test.size, AddAttention(c, test.size)).stats();
  EXPECT_EQ(Faults(*gpu_, c,
                   {.slack = kAttentionSlack,
                    .repeats = test.deterministic,
                    .private_output = members > 1 ? stats : kNoTensor}),
            "");
}

INSTANTIATE_TEST_SUITE_P(
    Small, Attention,
    testing::Values(AttentionCase{"Tiny", {1, 1, 1, 8, 2, 2}}, AttentionCase{"Ragged", {3, 6, 2, 24, 37, 37}},
                    AttentionCase{"RaggedDeterministic", {3, 6, 2, 24, 37, 37}, pb::F16, true},
                    AttentionCase{"OneKeyHead", {2, 4, 1, 64, 256, 256}, pb::F16},
                    AttentionCase{"Deterministic", {2, 2, 2, 128, 384, 384}, pb::BF16, true},
                    AttentionCase{"FirstOfTwo", {2, 4, 2, 64, 128, 256}},
                    AttentionCase{"LastOfThreeRagged", {2, 2, 2, 32, 26, 78}, pb::F16, false, 2},
                    AttentionCase{"SecondOfFourDeterministic", {2, 4, 1, 64, 256, 1024}, pb::BF16, true, 1}),
    CaseName);

INSTANTIATE_TEST_SUITE_P(
    Real, Attention,
    testing::Values(AttentionCase{"Llama7B", {1, 32, 32, 128, 4096, 4096}},
                    AttentionCase{"Llama1BDeterministic", {2, 32, 4, 64, 2048, 2048}, pb::BF16, true},
                    AttentionCase{"SecondOfTwo", {1, 8, 2, 128, 4096, 8192}, pb::BF16, false, 1}),
    CaseName);

using SlowAttention = GpuTest;

TEST_F(SlowAttention, ServesWhatCudnnCannot) {
  struct Unserved {
    pb::DType type;
    AttentionSize size;
    std::string reason;
  };
  for (const Unserved& test :
       {Unserved{pb::F32, {2, 4, 2, 16, 9, 9}, "fp32"}, Unserved{pb::BF16, {2, 5, 5, 10, 9, 9}, "head size"},
        Unserved{pb::BF16, {2, 4, 2, 16, 8, 16}, "dropout"},
        Unserved{pb::BF16, {1, 2, 2, 16, 1, 1}, "cuDNN"}}) {
    Case c(test.type);
    c.Join(pb::CONTEXT, 0, static_cast<int>(test.size.keys / test.size.queries));
    AddAttentionBackward(c, test.size, AddAttention(c, test.size, 0.25));
    EXPECT_THAT(BoundCase(*gpu_, c).SlowPaths(), Each(HasSubstr(test.reason)));
    EXPECT_EQ(Faults(*gpu_, c, {.slow_path = true}), "") << test.reason;
  }
}

TEST_F(SlowAttention, TakesTheForwardPassTooWhenTheBackwardLacksRoom) {
  constexpr AttentionSize kSize{1, 2, 2, 64, 128, 128};
  Case c(pb::BF16);
  AddAttentionBackward(c, kSize, AddAttention(c, kSize, 0.25)).set_workspace(c.Workspace(1024));
  EXPECT_THAT(BoundCase(*gpu_, c).SlowPaths(), Each(HasSubstr("cuDNN")));
}

// With one-hot values, `out` is the matrix of weights after dropout. With a one-hot d_out, the
// values' gradient is its transpose, as the backward pass saw it.
class AttentionDropout : public GpuTest {
 protected:
  static constexpr int64_t kHeads = 4;
  static constexpr int64_t kLength = 128;
  static constexpr int64_t kCols = kHeads * kLength;
  static constexpr AttentionSize kSize{1, kHeads, kHeads, kLength, kLength, kLength};
  static constexpr float kProbability = 0.25;

  struct Weights {
    std::vector<float> forward;  // The causal triangles of all heads.
    std::vector<float> backward;
  };

  Weights Reveal(int64_t token_id, uint64_t key, int member, float probability = kProbability) {
    Case c(pb::BF16);
    c.Join(pb::TENSOR, member, 2);
    pb::Attention& forward = AddAttention(c, kSize, kProbability);
    forward.mutable_shape()->mutable_dropout()->set_key(key);
    forward.mutable_shape()->mutable_dropout()->set_probability(probability);
    const pb::AttentionBackward& backward = AddAttentionBackward(c, kSize, forward);
    c.Set(forward.token_ids(), 0, 0, static_cast<double>(token_id));
    for (int64_t cell = 0; cell < kLength * kCols; ++cell) {
      const double value = cell / kCols == cell % kLength ? 1 : 0;
      c.Set(forward.qkv(), cell / kCols, 2 * kCols + cell % kCols, value);
      c.Set(backward.d_out(), cell / kCols, cell % kCols, value);
    }
    BoundCase bound(*gpu_, c);
    EXPECT_THAT(bound.SlowPaths(), Each(""));
    const Image result = bound.Run(/*as_graph=*/true);
    return Triangles(c.Values(result, forward.out()), c.Values(result, backward.d_qkv()));
  }

  static Weights Triangles(const std::vector<float>& out, const std::vector<float>& d_qkv) {
    Weights weights;
    for (int64_t head = 0; head < kCols; head += kLength) {
      for (int64_t query = 0; query < kLength; ++query) {
        for (int64_t key = 0; key <= query; ++key) {
          weights.forward.push_back(out[query * kCols + head + key]);
          weights.backward.push_back(d_qkv[key * 3 * kCols + 2 * kCols + head + query]);
        }
      }
    }
    return weights;
  }

  static double Share(size_t count, const std::function<bool(size_t)>& holds) {
    double share = 0;
    for (size_t i = 0; i < count; ++i) share += holds(i) ? 1 : 0;
    return share / static_cast<double>(count);
  }
};

TEST_F(AttentionDropout, DropsAndScalesAlikeInBothPasses) {
  const std::vector<float> whole = Reveal(5, 1, 0, 0).forward;
  const Weights weights = Reveal(5, 1, 0);
  EXPECT_NEAR(Share(whole.size(), [&](size_t i) { return weights.forward[i] == 0; }), kProbability, 0.01);
  const auto consistent = [&](size_t i) {
    const float expected = weights.forward[i] == 0 ? 0 : whole[i] / (1 - kProbability);
    return std::abs(weights.forward[i] - expected) <= 0.02F * expected &&
           std::abs(weights.backward[i] - expected) <= 0.02F * expected;
  };
  EXPECT_EQ(Share(whole.size(), consistent), 1);
}

TEST_F(AttentionDropout, DependsOnTheTokensTheKeyAndTheHeads) {
  const std::vector<float> first = Reveal(5, 1, 0).forward;
  EXPECT_TRUE(Reveal(5, 1, 0).forward == first);
  for (const Weights& other : {Reveal(6, 1, 0), Reveal(5, 2, 0), Reveal(5, 1, 1)}) {
    const double both = Share(first.size(), [&](size_t i) { return first[i] == 0 && other.forward[i] == 0; });
    EXPECT_NEAR(both, kProbability * kProbability, 0.01);
  }
}

// The compiler's formulas against what cuDNN's first choice asks for.
class AttentionWorkspace : public Attention {
 protected:
  static int64_t Asked(bool backward, bool deterministic) {
    const AttentionSize& size = GetParam().size;
    const int64_t out = size.heads * size.head_size;
    const int64_t packed = out + 2 * size.kv_heads * size.head_size;
    const gpu::Sdpa sdpa(gpu::OpenCudnn(), {.backward = backward,
                                            .deterministic = deterministic,
                                            .batch = size.batch,
                                            .heads = size.heads,
                                            .kv_heads = size.kv_heads,
                                            .head_size = size.head_size,
                                            .queries = size.queries,
                                            .keys = size.keys,
                                            .q = {size.queries * packed, packed},
                                            .out = {size.queries * out, out},
                                            .kv = {size.keys * packed, packed},
                                            .d_kv = {size.keys * packed, packed},
                                            .max_workspace_bytes = int64_t{1} << 50});
    EXPECT_EQ(sdpa.refusal(), "");
    return sdpa.WorkspaceBytes();
  }
};

TEST_P(AttentionWorkspace, IsCoveredWithoutGrossExcess) {
  const AttentionSize& size = GetParam().size;
  EXPECT_LT(Asked(false, false), AttentionWorkspaceBytes(size));
  for (const bool deterministic : {false, true}) {
    const int64_t asked = Asked(true, deterministic);
    const int64_t budget = AttentionBackwardWorkspaceBytes(size, deterministic);
    EXPECT_LT(asked, budget) << "deterministic " << deterministic;
    EXPECT_LT(budget, 2 * asked + 2 * kMiB) << "deterministic " << deterministic;
  }
}

INSTANTIATE_TEST_SUITE_P(Real, AttentionWorkspace,
                         testing::Values(AttentionCase{"Llama7B", {1, 32, 32, 128, 4096, 4096}},
                                         AttentionCase{"Llama1B", {2, 32, 4, 64, 2048, 2048}},
                                         AttentionCase{"Llama8B", {1, 32, 8, 128, 8192, 8192}},
                                         AttentionCase{"Gpt2", {8, 12, 12, 64, 1024, 1024}},
                                         AttentionCase{"Long", {1, 8, 1, 128, 32768, 32768}},
                                         AttentionCase{"Short", {256, 8, 8, 32, 65, 65}},
                                         AttentionCase{"Ragged", {5, 12, 4, 80, 1001, 1001}},
                                         AttentionCase{"WideHeads", {2, 8, 8, 256, 2048, 2048}}),
                         CaseName);

}  // namespace
}  // namespace mplan
