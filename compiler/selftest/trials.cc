#include "compiler/selftest/trials.h"

#include <fmt/format.h>

#include "compiler/config/keys.h"

namespace mplan {
namespace {

using Kind = SelftestPart::Kind;

// bf16 keeps 8 bits, so one rounding is off by up to 0.4%, and a gradient has passed through dozens.
constexpr double kBf16Tolerance = 3e-2;

std::string Set(std::string_view key, int64_t value) { return fmt::format("{}={}", key, value); }

Settings With(Settings settings, const Settings& more) {
  settings.insert(settings.end(), more.begin(), more.end());
  return settings;
}

// The ranks of each group. The models grow with it, so it stays small.
int64_t GroupSizeFor(int64_t world) {
  for (const int64_t size : {2, 3, 5, 7}) {
    if (world % size == 0) return size;
  }
  return 2;
}

// As many as a token can have experts. That is more than a usual node has.
int64_t WideGroupFor(int64_t world) {
  int64_t size = kMaxTopK;
  while (size > 2 && world % size != 0) --size;
  return size;
}

// Large weights and a high rate let a wrong gradient show. Adam's epsilon keeps it from magnifying rounding.
Settings TinyModel(int64_t world, int64_t n) {
  return {Set("model.layers", 2 * n),
          "model.hidden=64",
          Set("model.heads", 2 * n),
          Set("model.kv_heads", n),
          "model.head_size=32",
          Set("model.ffn_hidden", 32 * n),
          "model.vocab=101",
          Set("model.seq_length", 8 * n * n),
          "model.tie_embeddings=true",
          "model.hidden_dropout=0.1",
          "model.init_std=0.1",
          "train.precision=fp32",
          "train.steps=2",
          Set("train.global_batch", 2 * world),
          "optimizer.lr=1e-2",
          "optimizer.epsilon=1e-4",
          "optimizer.clip=0.3"};
}

// Wide enough to keep a GPU busy, so that its time says something.
Settings WideModel(int64_t world, int64_t n) {
  return {"model.layers=2",
          "model.hidden=2048",
          Set("model.heads", 8 * n),
          "model.head_size=128",
          Set("model.ffn_hidden", 2048 * n),
          "model.vocab=8192",
          Set("model.seq_length", 1024 * n),
          "train.steps=6",
          "train.micro_batch=2",
          Set("train.global_batch", 8 * world)};
}

}  // namespace

std::vector<SelftestTrial> Trials(int64_t world, int64_t ranks_per_node, bool on_cpus) {
  const int64_t n = GroupSizeFor(world);
  const std::string tensor = Set("parallel.tensor", n);
  const std::string pipeline = Set("parallel.pipeline", n);
  const std::string context = Set("parallel.context", n);
  const std::string expert = Set("parallel.expert", n);
  const std::string experts = Set("model.moe.experts", 2 * n);

  const Settings dense = TinyModel(world, n);
  // Each token goes to every expert, so no rounding can change a choice.
  const Settings sparse = With(dense, {experts, Set("model.moe.top_k", 2 * n), "model.moe.balance_loss=0.1"});
  // Rounding adds up over the layers. The rate keeps the second step's weights, and so its gradients, close.
  const Settings narrow = With(dense, {"model.layers=2", "train.precision=bf16", "optimizer.lr=1e-4"});
  const std::string overlap = "parallel.tensor_overlap=true";
  const int64_t wide = WideGroupFor(world);
  // A whole node's exchange is where NCCL needs most memory.
  const int64_t node = ranks_per_node > 1 ? ranks_per_node : n;
  const Settings timed = on_cpus ? dense : WideModel(world, n);

  return {
      {Kind::kLayout,
       "data",
       1,
       dense,
       {"parallel.distributed_optimizer=false", "parallel.bucket_elements=20000"}},
      {Kind::kLayout, "distributed optimizer", 1, dense, {"parallel.bucket_elements=20000"}},
      {Kind::kLayout, "optimizer instances", n, dense, {Set("parallel.optimizer_instances", n)}},
      {Kind::kLayout, "FSDP", 1, dense, {"parallel.fsdp=true", "parallel.bucket_elements=20000"}},
      {Kind::kLayout,
       "offload",
       1,
       narrow,
       {"optimizer.offload=true", "train.offload_activations=true", "parallel.bucket_elements=20000"},
       kBf16Tolerance},
      {Kind::kLayout, "tensor", n, dense, {tensor, "parallel.sequence=false"}},
      {Kind::kLayout, "tensor overlap", n, dense, {tensor, overlap, "parallel.peer_memory=false"}},
      // So small a model takes copy engines only where its link is said to be slow.
      {Kind::kLayout, "peer memory", n, dense, {tensor, overlap, "cluster.nvlink_gb_per_s=0.01"}},
      {Kind::kLayout, "sequence in bf16", n, narrow, {tensor}, kBf16Tolerance},
      {Kind::kLayout, "chunked loss", n, dense, {tensor, "train.loss_chunk_tokens=24"}},
      {Kind::kLayout, "pipeline", n, dense, {pipeline}},
      {Kind::kLayout, "interleaved pipeline", n, dense, {pipeline, "parallel.virtual_stages=2"}},
      {Kind::kLayout, "zero-bubble pipeline", n, dense, {pipeline, "parallel.schedule=zero-bubble"}},
      {Kind::kLayout, "ZB-V pipeline", n, dense, {pipeline, "parallel.schedule=zb-v"}},
      {Kind::kLayout, "context", n, dense, {context}},
      {Kind::kLayout,
       "windows in bf16",
       n,
       With(narrow, {"model.window=12", "model.layer_types=sliding_attention,full_attention"}),
       {context},
       kBf16Tolerance},
      {Kind::kLayout, "context all-to-all", n, dense, {context, Set("parallel.context_inner", n)}},
      {Kind::kLayout,
       "QK norm across tensor ranks",
       n,
       With(dense, {"model.qk_norm=true", "model.qk_norm_scope=all"}),
       {tensor}},
      // The epsilon keeps the norm of a head that is nearly zero from blowing rounding up.
      {Kind::kLayout,
       "Gated DeltaNet across context ranks",
       n,
       With(dense,
            {"model.layers=2", "model.layer_types=linear_attention,full_attention",
             Set("model.delta_net.key_heads", n), Set("model.delta_net.value_heads", 2 * n),
             "model.delta_net.key_size=16", "model.delta_net.value_size=16", "model.norm_epsilon=1e-2"}),
       {context}},
      {Kind::kLayout, "experts", n, sparse, {expert}},
      {Kind::kLayout,
       "experts in a wide group",
       wide,
       With(sparse, {Set("model.moe.experts", wide), Set("model.moe.top_k", wide)}),
       {Set("parallel.expert", wide)}},
      {Kind::kLayout, "experts and tensor", n * n, sparse, {tensor, expert}},
      {Kind::kLayout,
       "shared expert",
       n,
       With(sparse, {Set("model.moe.shared_ffn_hidden", 32 * n), "model.moe.shared_gate=true"}),
       {tensor, expert, "parallel.expert_tensor=1"}},
      {Kind::kLayout, "tensor and pipeline", n * n, dense, {tensor, pipeline, "train.recompute=full"}},
      // The layout is that of the second start, in which each rank needs what all the others saved.
      {Kind::kResume, "save and resume", 1, dense, {"parallel.distributed_optimizer=false"}},
      {Kind::kSpeed, "speed of data", 1, timed, {}},
      {Kind::kSpeed, "speed of tensor", n, timed, {tensor}},
      {Kind::kSpeed,
       "speed of experts",
       node,
       With(timed, {Set("model.moe.experts", 2 * node), Set("model.ffn_hidden", on_cpus ? 32 : 1024)}),
       {Set("parallel.expert", node)}},
  };
}

}  // namespace mplan
