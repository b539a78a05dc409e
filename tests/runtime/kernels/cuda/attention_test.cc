#include <gmock/gmock.h>

#include "runtime/kernels/attention/cases.h"
#include "runtime/kernels/attention/sdpa.h"
#include "runtime/kernels/cuda/binder.h"
#include "runtime/selftest/kernels/table.h"
#include "schema/attention_kernels.h"
#include "schema/fp8_scale.h"
#include "support/error.h"
#include "support/units.h"
#include "tests/runtime/kernels/cuda/fixture.h"

namespace mplan {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Each method gives a changed copy.
struct Trial {
  Trial In(pb::DType other) const {
    return With([&](Trial& t) { t.type = other; });
  }
  Trial Deterministic() const {
    return With([](Trial& t) { t.deterministic = true; });
  }
  Trial AsMember(int other) const {
    return With([&](Trial& t) { t.member = other; });
  }
  Trial Apart() const {
    return With([](Trial& t) { t.size.apart = true; });
  }
  Trial Values(int64_t v_size) const {
    return With([&](Trial& t) { t.size.v_size = v_size; });
  }
  Trial Scaled(double scale) const {
    return With([&](Trial& t) { t.size.scale = scale; });
  }
  Trial Within(int64_t window) const {
    return With([&](Trial& t) { t.size.window = window; });
  }
  Trial Dropping() const {
    return With([](Trial& t) { t.size.dropout = 0.25; });
  }
  Trial InDocuments(uint64_t length) const {
    return With([&](Trial& t) { t.size.document_length = length; });
  }

  Trial WithSinks() const {
    return With([](Trial& t) { t.size.sinks = true; });
  }

  Trial With(const std::function<void(Trial&)>& change) const {
    Trial copy = *this;
    change(copy);
    return copy;
  }

  Case Build() const {
    Case c(type);
    c.plan.mutable_target()->set_architecture(gpu::CurrentArchitecture());
    c.Join(pb::CONTEXT, member, static_cast<int>(size.keys / size.queries));
    c.plan.mutable_training()->set_deterministic(deterministic);
    AddBothAttentions(c, size);
    return c;
  }

  friend void PrintTo(const Trial& trial, std::ostream* out) { *out << trial.name; }

  std::string name;
  AttentionCase size;
  pb::DType type = pb::BF16;
  bool deterministic = false;
  int member = 0;  // On the context axis, whose size is keys / queries.
};

std::string TrialName(const testing::TestParamInfo<Trial>& info) { return info.param.name; }

class Attention : public GpuTest, public testing::WithParamInterface<Trial> {};

TEST_P(Attention, MatchesItsReference) {
  Case c = GetParam().Build();
  EXPECT_EQ(AttentionFaults(*gpu_, c), "");
  if (TakesCudnn(c)) return;
  UseAmpereKernels(c);
  EXPECT_EQ(AttentionFaults(*gpu_, c), "") << "with Ampere's kernels";
}

INSTANTIATE_TEST_SUITE_P(
    Small, Attention,
    testing::Values(Trial{"Tiny", {1, 1, 1, 8, 2, 2}}, Trial{"Ragged", {3, 6, 2, 24, 37, 37}},
                    Trial{"RaggedDeterministic", {3, 6, 2, 24, 37, 37}}.In(pb::F16).Deterministic(),
                    Trial{"OneKeyHead", {2, 4, 1, 64, 256, 256}}.In(pb::F16),
                    Trial{"Deterministic", {2, 2, 2, 128, 384, 384}}.Deterministic(),
                    Trial{"FirstOfTwo", {2, 4, 2, 64, 128, 256}},
                    Trial{"LastOfThreeRagged", {2, 2, 2, 32, 26, 78}}.In(pb::F16).AsMember(2),
                    Trial{"SecondOfFourDeterministic", {2, 4, 1, 64, 256, 1024}}.Deterministic().AsMember(1),
                    Trial{"ApartAndScaled", {2, 4, 4, 64, 200, 200}}.Apart().Scaled(0.3),
                    Trial{"ApartSecondOfTwo", {2, 4, 2, 64, 128, 256}}.Apart().Values(32).AsMember(1),
                    Trial{"WithSinks", {2, 4, 2, 64, 200, 200}}.WithSinks()),
    TrialName);

INSTANTIATE_TEST_SUITE_P(
    Flash, Attention,
    testing::Values(
        Trial{"InRaggedDocuments", {3, 6, 2, 24, 37, 37}}.InDocuments(5),
        // A query's first tiles of keys are all of other documents.
        Trial{"InDocuments", {2, 4, 1, 64, 512, 512}}.In(pb::F16).InDocuments(60),
        Trial{"InOneDocument", {1, 4, 4, 128, 700, 700}}.InDocuments(1 << 30),
        Trial{"InDocumentsOfTwoTokens", {2, 4, 2, 64, 192, 192}}.InDocuments(2),
        Trial{"OfMoreHeadsThanRunTogether", {2, 18, 18, 32, 300, 300}}.InDocuments(100),
        // So many blocks that each takes all of a key head's query heads.
        Trial{"WithoutSplits", {64, 24, 8, 16, 40, 40}}.InDocuments(20),
        Trial{"OfMoreBlocksThanAreSortedTogether", {1100, 1, 1, 8, 3, 3}}.InDocuments(2),
        Trial{"WithUnlikeHeads", {2, 4, 2, 40, 200, 200}}.Values(136).Apart().InDocuments(90),
        // No query of this rank sees some of the keys.
        Trial{"SecondOfFour", {2, 4, 2, 128, 512, 2048}}.InDocuments(150).AsMember(1),
        Trial{"LastOfThreeRagged", {2, 2, 2, 32, 150, 450}}.InDocuments(200).Within(70).AsMember(2),
        Trial{"OneQueryInAPiece", {2, 2, 2, 64, 2, 4}},
        Trial{"UnalignedStatsOfAPiece", {1, 1, 1, 64, 18, 36}}.AsMember(1),
        Trial{"DroppingOnAContextRank", {2, 4, 2, 64, 202, 404}}.Dropping().AsMember(1),
        Trial{"WithSinks", {2, 4, 2, 64, 256, 512}}.InDocuments(90).WithSinks()),
    TrialName);

INSTANTIATE_TEST_SUITE_P(
    Window, Attention,
    testing::Values(
        Trial{"OfTwo", {2, 2, 2, 64, 300, 300}}.Within(2),
        Trial{"Ragged", {3, 6, 2, 24, 37, 37}}.Within(5).In(pb::F16),
        Trial{"OfOneTile", {2, 4, 1, 128, 640, 640}}.Within(128),
        Trial{"OneShort", {1, 2, 2, 64, 64, 64}}.Within(63),
        Trial{"LongerThanTheSequence", {1, 2, 2, 64, 64, 64}}.Within(1000),
        Trial{"Deterministic", {2, 4, 2, 128, 640, 640}}.Within(100).Deterministic(),
        Trial{"UnlikeHeads", {2, 4, 2, 192, 384, 384}}.Within(100).Values(128).Apart(),
        Trial{"InDocuments", {2, 4, 2, 64, 512, 512}}.Within(40).InDocuments(60),
        Trial{"InDocumentsDeterministic", {2, 4, 2, 64, 512, 512}}.Within(40).InDocuments(60).Deterministic(),
        // The two pieces' keys lie apart, overlap, and start with the sequence.
        Trial{"SecondOfFour", {2, 4, 2, 64, 256, 1024}}.Within(50).AsMember(1),
        Trial{"LastOfFour", {2, 4, 2, 128, 512, 2048}}.Within(256).AsMember(3).Apart(),
        Trial{"FirstOfTwo", {2, 4, 4, 64, 512, 1024}}.Within(300),
        Trial{"LastOfThreeRagged", {2, 2, 2, 32, 26, 78}}.Within(7).AsMember(2),
        Trial{"SecondOfFourDeterministic", {2, 4, 1, 64, 512, 2048}}.Within(300).AsMember(1).Deterministic()),
    TrialName);

using SharedKey = GpuTest;

TEST_F(SharedKey, TakesAnySize) {
  for (const pb::DType type : {pb::F32, pb::BF16}) {
    EXPECT_EQ(FaultsOf(type, [](Case& c) { AddSharedKeys(c, 128, 64); }), "");
    EXPECT_EQ(FaultsOf(type, [](Case& c) { AddSharedKeys(c, 13, 6); }), "");
  }
}

using WindowDropout = GpuTest;

TEST_F(WindowDropout, DropsAlikeInBothPasses) {
  EXPECT_EQ(DropoutFaults(*gpu_, Trial{"", {1, 4, 4, 128, 128, 128}}.Within(40).Dropping().Build()), "");
}

std::vector<Trial> UnlikeHeads() {
  std::vector<Trial> trials;
  for (const auto& [qk_size, v_size] :
       {std::pair{24, 40}, {64, 128}, {128, 64}, {96, 64}, {192, 128}, {256, 64}, {64, 256}}) {
    const std::string name = fmt::format("Keys{}Values{}", qk_size, v_size);
    trials.push_back(Trial{name, {2, 4, 2, qk_size, 200, 200}}.Values(v_size).Apart());
    trials.push_back(
        Trial{name + "Deterministic", {2, 2, 2, qk_size, 256, 256}}.Values(v_size).Deterministic());
  }
  return trials;
}

INSTANTIATE_TEST_SUITE_P(UnlikeHeads, Attention, testing::ValuesIn(UnlikeHeads()), TrialName);

INSTANTIATE_TEST_SUITE_P(
    Real, Attention,
    testing::Values(Trial{"Llama7B", {1, 32, 32, 128, 4096, 4096}},
                    Trial{"Llama1BDeterministic", {2, 32, 4, 64, 2048, 2048}}.Deterministic(),
                    Trial{"SecondOfTwo", {1, 8, 2, 128, 4096, 8192}}.AsMember(1),
                    Trial{"Window", {1, 8, 2, 128, 8192, 8192}}.Within(4096),
                    Trial{"WindowSecondOfTwo", {1, 8, 2, 128, 4096, 8192}}.Within(1024).AsMember(1),
                    Trial{"InDocuments", {1, 32, 8, 128, 4096, 4096}}.InDocuments(700),
                    Trial{"Latent", {1, 16, 16, 192, 4096, 4096}}.Values(128).Apart()),
    TrialName);

using Fp8Attention = GpuTest;

TEST_F(Fp8Attention, MatchesItsReferenceForEveryHeadThatTheCompilerTakes) {
  if (!CanRun({.needs = KernelCheck::Needs::kHopperOrLater})) GTEST_SKIP() << "needs Hopper or later";
  for (int64_t head = kFp8Multiple; head <= kMaxFp8AttentionHead; head += kFp8Multiple) {
    const int64_t length = head == kFp8Multiple ? 16 : 328;
    Trial trial = {"", {2, 4, 2, head, length, length}};
    trial.size.fp8 = true;
    trial.size.apart = trial.size.sinks = head == 64;
    EXPECT_EQ(AttentionFaults(*gpu_, trial.Build()), "") << head;
  }
}

// A refusal that FallbackReason does not foresee would stop a user's run.
class AttentionSupport : public Attention {};

TEST_P(AttentionSupport, IsAsPlanned) {
  const Case c = GetParam().Build();
  EXPECT_THAT(BoundCase(*gpu_, c).Fallbacks(), Each(""));
  // cuDNN draws its own dropout mask, so with one it is enough that both directions bind and run.
  if (GetParam().size.dropout == 0 || !TakesCudnn(c)) {
    EXPECT_EQ(AttentionFaults(*gpu_, c), "");
  }
}

std::vector<Trial> Combinations() {
  std::vector<Trial> trials = {
      Trial{"TwoQueriesInAPiece", {2, 2, 2, 64, 4, 8}},
      Trial{"WideHeadsOfAContextRank", {1, 4, 2, 256, 256, 512}}.Within(100).AsMember(1),
      Trial{"WideHeadsOfAContextRankDeterministic", {1, 4, 2, 256, 256, 512}}.Deterministic()};
  for (const auto& [qk_size, v_size] : {std::pair{80, 80}, {192, 128}, {256, 256}}) {
    for (int features = 0; features < 16; ++features) {
      Trial trial = Trial{"", {2, 4, 2, qk_size, 328, 328}}.Values(v_size);
      trial.name = fmt::format("Keys{}", qk_size);
      const auto add = [&](int bit, const Trial& changed, std::string_view word) {
        if ((features & bit) == 0) return;
        trial = changed;
        trial.name += word;
      };
      add(1, trial.Within(100), "Window");
      add(2, trial.InDocuments(90), "Documents");
      add(4, trial.Dropping(), "Dropout");
      add(8, trial.Deterministic(), "Deterministic");
      trials.push_back(trial);
    }
  }
  return trials;
}

INSTANTIATE_TEST_SUITE_P(Combinations, AttentionSupport, testing::ValuesIn(Combinations()), TrialName);

using AttentionFallback = GpuTest;

TEST_F(AttentionFallback, ServesWhatTheFastKernelsCannot) {
  // Each name is a part of the reason.
  for (const Trial& trial :
       {Trial{"fp32", {2, 4, 2, 16, 9, 9}}.In(pb::F32), Trial{"head", {2, 5, 5, 10, 9, 9}},
        Trial{"head", {2, 2, 2, 16, 9, 9}}.Values(12), Trial{"head", {1, 2, 2, 264, 9, 9}}}) {
    const Case c = trial.Dropping().Build();
    EXPECT_THAT(BoundCase(*gpu_, c).Fallbacks(), Each(HasSubstr(trial.name)));
    EXPECT_EQ(Faults(*gpu_, c, {.fallback = true}), "") << trial.name;
  }
}

TEST_F(AttentionFallback, IsAnErrorUnlessPlanned) {
  Case c(pb::BF16);
  AddBothAttentions(c, {1, 2, 2, 64, 128, 128}).set_workspace(c.Workspace(1024));
  const auto bind = [&] { BoundCase(*gpu_, c); };
  c.plan.mutable_target()->set_architecture(gpu::CurrentArchitecture());
  EXPECT_THAT(bind, ThrowsMessage<Error>(
                        AllOf(HasSubstr("op `op2`"), HasSubstr("cuDNN"), HasSubstr("mrun --version"))));
  c.plan.mutable_target()->set_architecture(gpu::CurrentArchitecture() == pb::Target::ADA ? pb::Target::HOPPER
                                                                                          : pb::Target::ADA);
  EXPECT_THAT(bind, ThrowsMessage<Error>(AllOf(HasSubstr(gpu_->Name()), HasSubstr("cluster.profile"))));
}

// With one-hot values, `out` is the matrix of weights after dropout. With a one-hot d_out, the
// values' gradient is its transpose, as the backward pass saw it.
class AttentionDropout : public GpuTest {
 protected:
  static constexpr int64_t kHeads = 4;
  static constexpr int64_t kLength = 128;
  static constexpr int64_t kCols = kHeads * kLength;
  static constexpr float kProbability = 0.25;

  struct Weights {
    std::vector<float> forward;  // The causal triangles of all heads.
    std::vector<float> backward;
  };

  Weights Reveal(int64_t global_position, uint64_t key, int member, float probability = kProbability) {
    Case c(pb::BF16);
    c.Join(pb::TENSOR, member, 2);
    AttentionCase size{1, kHeads, kHeads, kLength, kLength, kLength};
    size.dropout = kProbability;
    pb::Attention& forward = AddAttention(c, size);
    forward.mutable_shape()->mutable_dropout()->set_key(key);
    forward.mutable_shape()->mutable_dropout()->set_probability(probability);
    const pb::AttentionBackward& backward = AddAttentionBackward(c, size, forward);
    c.Set(forward.global_positions(), 0, 0, static_cast<double>(global_position));
    for (int64_t cell = 0; cell < kLength * kCols; ++cell) {
      const double value = cell / kCols == cell % kLength ? 1 : 0;
      c.Set(forward.v(), cell / kCols, cell % kCols, value);
      c.Set(backward.d_out(), cell / kCols, cell % kCols, value);
    }
    BoundCase bound(*gpu_, c);
    EXPECT_THAT(bound.Fallbacks(), Each(""));
    const Image result = bound.Run(/*as_graph=*/true);
    return Triangles(c.Values(result, forward.out()), c.Values(result, backward.d_v()));
  }

  static Weights Triangles(const std::vector<float>& out, const std::vector<float>& d_v) {
    Weights weights;
    for (int64_t head = 0; head < kCols; head += kLength) {
      for (int64_t query = 0; query < kLength; ++query) {
        for (int64_t key = 0; key <= query; ++key) {
          weights.forward.push_back(out[query * kCols + head + key]);
          weights.backward.push_back(d_v[key * kCols + head + query]);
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
  static int64_t Asked(bool backward) {
    const AttentionCase& size = GetParam().size;
    const int64_t out = size.heads * size.v_size;
    const int64_t cols = (size.heads + size.kv_heads) * size.qk_size + size.kv_heads * size.v_size;
    const gpu::TokenStrides packed{size.queries * cols, cols};
    const gpu::Sdpa sdpa(gpu::OpenCudnn(), {.backward = backward,
                                            .batch = size.batch,
                                            .heads = size.heads,
                                            .kv_heads = size.kv_heads,
                                            .qk_size = size.qk_size,
                                            .v_size = size.v_size,
                                            .queries = size.queries,
                                            .keys = size.keys,
                                            .q = packed,
                                            .k = packed,
                                            .v = packed,
                                            .out = {size.queries * out, out},
                                            .d_q = packed,
                                            .d_k = packed,
                                            .d_v = packed,
                                            .max_workspace_bytes = int64_t{1} << 50});
    EXPECT_EQ(sdpa.refusal(), "");
    return sdpa.WorkspaceBytes();
  }
};

TEST_P(AttentionWorkspace, IsCoveredWithoutGrossExcess) {
  const AttentionCase& size = GetParam().size;
  const auto planned = [&size](bool backward) {
    pb::Plan plan;
    plan.mutable_target()->set_architecture(gpu::CurrentArchitecture());
    pb::AttentionShape shape;
    shape.set_batch(size.batch);
    shape.set_heads(size.heads);
    shape.set_kv_heads(size.kv_heads);
    shape.set_qk_size(size.qk_size);
    shape.set_v_size(size.v_size);
    return AttentionWorkspaceBytes(plan, {shape, size.queries, size.keys}, backward);
  };
  EXPECT_LT(Asked(false), planned(false));
  const int64_t asked = Asked(true);
  EXPECT_LT(asked, planned(true));
  EXPECT_LT(planned(true), 2 * asked + 2 * kMiB);
}

INSTANTIATE_TEST_SUITE_P(Real, AttentionWorkspace,
                         testing::Values(Trial{"Llama7B", {1, 32, 32, 128, 4096, 4096}},
                                         Trial{"Llama1B", {2, 32, 4, 64, 2048, 2048}},
                                         Trial{"Llama8B", {1, 32, 8, 128, 8192, 8192}},
                                         Trial{"Gpt2", {8, 12, 12, 64, 1024, 1024}},
                                         Trial{"Long", {1, 8, 1, 128, 32768, 32768}},
                                         Trial{"Short", {256, 8, 8, 32, 65, 65}},
                                         Trial{"Ragged", {5, 12, 4, 80, 1001, 1001}},
                                         Trial{"Latent", {1, 16, 16, 192, 4096, 4096}}.Values(128),
                                         Trial{"WiderValues", {2, 16, 4, 64, 2048, 2048}}.Values(128),
                                         Trial{"WideHeads", {2, 8, 8, 256, 2048, 2048}}),
                         TrialName);

}  // namespace
}  // namespace mplan
