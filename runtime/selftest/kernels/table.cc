#include "runtime/selftest/kernels/table.h"

#include "runtime/selftest/kernels/expert_ops.h"
#include "runtime/selftest/kernels/fp8_ops.h"
#include "runtime/selftest/kernels/judges.h"
#include "runtime/selftest/kernels/setup_ops.h"

namespace mplan {
namespace {

using Checks = std::vector<KernelCheck>;
using Needs = KernelCheck::Needs;
using Types = std::vector<pb::DType>;

const Types kAll = {pb::F32, pb::BF16, pb::F16};
const Types kHalves = {pb::BF16, pb::F16};
const Types kBf16 = {pb::BF16};
const Types kF32 = {pb::F32};

// Several blocks, and a ragged end in each direction.
constexpr Shape kRows{72, 904};
constexpr Options kEverything{.addend = true, .bias = true, .dropout = 0.1F, .centred = true};

auto Expecting(Expectation expected) {
  return [expected](Device& gpu, const Case& c) { return Faults(gpu, c, expected); };
}

void Embeddings(Case& c) {
  c.Join(pb::TENSOR, 1, 3);
  AddEmbed(c, kRows, 11, {.addend = true});
  AddEmbedBackward(c, {1100, 24}, 8);
  AddEmbedBackward(c, {9000, 24}, 257).set_pad_token(260);
}

void Norms(Case& c) {
  AddAdd(c, kRows, kEverything);
  for (const Options options : {Options{}, kEverything}) {
    AddNorm(c, kRows, options);
    AddNormBackward(c, kRows, options);
    AddHeadNorms(c, {33, 4, 2, 64}, options);
  }
}

void Activations(Case& c) {
  for (const pb::Nonlinearity function : {pb::SWIGLU, pb::GELU, pb::GELU_TANH}) {
    AddActivation(c, kRows, function);
    AddActivationBackward(c, kRows, function, {});
    AddActivation(c, kRows, function).set_used_rows(AddCount(c, 33));
    AddActivationBackward(c, kRows, function, {.in_place = true}).set_used_rows(AddCount(c, 33));
  }
}

void Losses(Case& c) {
  const TensorId ignored = c.Poisoned(pb::F32, {kRows.rows, 1});
  for (int64_t row = 0; row < kRows.rows; ++row) c.Set(ignored, row, 0, row % 3 == 0 ? 1 : 0);
  AddCrossEntropy(c, kRows, 900, {}).set_ignored(ignored);
  AddCrossEntropy(c, {3, 128256}, 128256, {.in_place = true});
}

void SharedVocabulary(Case& c) {
  c.Join(pb::TENSOR, 1, 2);
  AddLogitStats(c, kRows, 1500);
  AddCrossEntropy(c, kRows, 1500, {}).set_stats(c.Normal(pb::F32, {2 * kRows.rows, 2}, 12, 1));
  AddTopLogits(c, kRows, 16, 1500);
}

void Batches(Case& c) {
  c.Join(pb::CONTEXT, 2, 3);
  AddSplitBatch(c, 300);
  AddFindDocuments(c, 1200, 50);
}

void Copies(Case& c) {
  c.AddOp().mutable_zero()->set_out(c.Poisoned(kRows));
  pb::Copy& copy = *c.AddOp().mutable_copy();
  copy.set_x(c.Normal(kRows));
  copy.set_out(c.Poisoned(kRows));
  AddCopyOfTiles(c, {2, 16});
}

void Sums(Case& c) {
  c.accumulate = true;
  AddColumnSum(c, kRows);
  AddSumSquares(c, 100'001);
}

void StepStates(Case& c) {
  pb::Optimizer& optimizer = *c.plan.mutable_optimizer();
  optimizer.set_clip(1);
  optimizer.mutable_rate()->set_peak(1e-3);
  optimizer.mutable_rate()->set_decay(pb::LearningRate::COSINE);
  pb::PrepareUpdate& op = *c.AddOp().mutable_prepare_update();
  op.set_state(
      c.State({.step_samples = 8, .marks = {.decay_end = 1000}, .trained_samples = 320, .updates = 40}));
  op.set_squares(c.Normal(pb::F32, {1, 1}, 100));
  op.set_ignored(c.Normal(pb::F32, {1, 1}, 10));
}

void Products(Case& c) {
  AddGemm(c, {.rows = 296, .cols = 328, .depth = 200, .transpose_b = true}, c.dtype, kEverything);
  AddGemm(c, {.rows = 296, .cols = 200, .depth = 328}, c.dtype);
  AddGemm(c, {.rows = 328, .cols = 200, .depth = 136, .transpose_a = true}, pb::F32);
}

void SwigluProducts(Case& c) {
  const TensorId workspace = c.Workspace(kGemmWorkspaceBytes);
  AddSwigluGemm(c, {296, 328, 200}).set_workspace(workspace);
  AddSwigluGemmBackward(c, {296, 328, 200}, {.in_place = true}).set_workspace(workspace);
}

// Several tiles for each block.
void HopperSwigluProducts(Case& c) {
  c.own_products = true;
  AddSwigluGemm(c, {2600, 3400, 72});
  AddSwigluGemmBackward(c, {2600, 3400, 72}, {.in_place = true});
}

void Attention(Case& c, AttentionSize size, float dropout = 0) {
  AddAttentionBackward(c, size, AddAttention(c, size, dropout));
}

void AttentionOfAContextRank(Case& c) {
  c.Join(pb::CONTEXT, 1, 2);
  Attention(c, {2, 4, 2, 64, 128, 256});
}

// cuDNN rounds the softmax and its gradient to 16 bits on their way to the next product.
std::string AttentionFaults(Device& gpu, const Case& c) {
  const pb::Attention& forward = c.ops()[0].attention();
  return Faults(gpu, c,
                {.slack = 3,
                 .repeats = false,
                 .private_output = forward.kv() != kNoTensor ? forward.stats() : kNoTensor});
}

void Routers(Case& c) {
  constexpr RouterSize kRouter{2, 700, 16, 2};
  AddChooseExperts(c, kRouter, {.bias = true});
  AddGate(c, kRouter, {.bias = true});
  AddGateBackward(c, kRouter, {.bias = true});
  AddCountChoices(c, {kRouter, 2});
  for (const auto term : {pb::SumRouter::PROBABILITIES, pb::SumRouter::ENTROPY})
    AddSumRouter(c, {kRouter, 50}, term, /*bias=*/true);
}

void ExpertRows(Case& c) {
  constexpr PairsSize kPairs{{33, 1160}, 2, 5, 2};
  c.Join(pb::EXPERT, 2, 3);
  AddPermute(c, kPairs);
  AddCombine(c, kPairs, {.addend = true});
  AddCombineBackward(c, kPairs);
  AddExpertOffsets(c, {3, 7, 4});
  AddRegroup(c, {3, 7, 4}, 1032);
  AddRegroup(c, {3, 7, 4}, 1032).set_back(true);
}

void GroupedProducts(Case& c) {
  AddGroupedLayer(c, {{0, 3, 145, 0, 64, 1, 301}, 136, 72, 70}, {.bias = true});
}

void AmpereGroupedProducts(Case& c) {
  GroupedProducts(c);
  ShrinkWorkspaces(c);
}

void Casts(Case& c) {
  for (const pb::DType format : {pb::E4M3, pb::E5M2}) AddQuantize(c, c.Normal(kRows), format);
  AddTranspose(c, kRows);
  AddScales(c);
}

void Fp8Products(Case& c) {
  AddFp8Gemm(c, {512, 1024, 768}, pb::E4M3, pb::BF16, kEverything);
  AddFp8Gemm(c, {48, 176, 80}, pb::E5M2, pb::BF16);
}

KernelCheck Fused(std::string_view name, void (*add_producer)(Case&)) {
  const auto build = [add_producer](Case& c) {
    add_producer(c);
    AddFusedAndApart(c);
  };
  return {name, kBf16, build, FusionFaults, Needs::kFp8};
}

}  // namespace

Checks KernelChecks() {
  return {
      {"initialisation", kAll, [](Case& c) { AddInitialize(c, 1); }},
      {"batches", kF32, Batches},
      {"embeddings", kAll, Embeddings},
      {"norms", kAll, Norms},
      {"rotary table", kF32, [](Case& c) { AddRopeTable(c, {4096, 128}); }},
      {"rotary positions", kAll, [](Case& c) { AddRope(c, {72, 320}, 3, 64, {}); }},
      {"activations", kAll, Activations},
      {"loss", kAll, Losses},
      {"shared vocabulary", kAll, SharedVocabulary},
      {"copies", kAll, Copies},
      {"sums", kAll, Sums},
      {"rate and clipping", kF32, StepStates, StateFaults},
      {"AdamW", kAll, [](Case& c) { AddAdamW(c, 100'003); }},
      {"products", kAll, Products},
      {"products with SwiGLU", kHalves, SwigluProducts},
      {"Hopper's products with SwiGLU", kHalves, HopperSwigluProducts, Expecting({}), Needs::kHopper},
      {"attention", kHalves, [](Case& c) { Attention(c, {2, 4, 2, 128, 384, 384}); }, AttentionFaults},
      {"attention of a context rank", kBf16, AttentionOfAContextRank, AttentionFaults},
      {"attention in documents", kBf16,
       [](Case& c) { AddAttentionInDocuments(c, {2, 4, 1, 64, 512, 512}, 60); }, AttentionFaults},
      {"attention with dropout", kBf16, [](Case& c) { Attention(c, {1, 4, 4, 128, 128, 128}, 0.25); },
       DropoutFaults},
      {"routers", kAll, Routers},
      {"experts' rows", kAll, ExpertRows},
      {"Ampere's grouped products", kHalves, AmpereGroupedProducts},
      {"Hopper's grouped products", kHalves, GroupedProducts, Expecting({}), Needs::kHopper},
      {"FP8 casts", kBf16, Casts, Expecting({}), Needs::kFp8},
      {"FP8 products", kBf16, Fp8Products, Expecting({}), Needs::kFp8},
      // Hopper's FP8 tensor cores keep about 14 bits of a sum, so an fp32 result is good to only 1e-3.
      {"FP8 weight gradients", kBf16, [](Case& c) { AddFp8Gemm(c, {48, 176, 80}, pb::E5M2, pb::F32); },
       Expecting({.slack = 100}), Needs::kFp8},
      Fused("FP8 norms", [](Case& c) { AddNorm(c, kRows, {.addend = true}); }),
      Fused("FP8 activations", [](Case& c) { AddActivation(c, kRows, pb::SWIGLU); }),
      Fused("FP8 activation gradients", [](Case& c) { AddActivationBackward(c, kRows, pb::SWIGLU, {}); }),
      Fused("FP8 rotary gradients", [](Case& c) { AddRope(c, {72, 640}, 3, 128, {}).set_inverse(true); }),
  };
}

}  // namespace mplan
