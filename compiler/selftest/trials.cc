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

// The models and the axes' settings for groups of `n`.
class TrialList {
 public:
  TrialList(int64_t world, int64_t n) : world_(world), n_(n) {}

  std::vector<SelftestTrial> Layouts() const {
    const Settings muon = With(dense_, {"optimizer.kind=muon"});
    const std::string overlap = "parallel.tensor_overlap=true";
    return {
        {Kind::kLayout,
         "data",
         1,
         dense_,
         {"parallel.distributed_optimizer=false", "parallel.bucket_elements=20000"}},
        {Kind::kLayout, "distributed optimizer", 1, dense_, {"parallel.bucket_elements=20000"}},
        {Kind::kLayout, "optimizer instances", n_, dense_, {Set("parallel.optimizer_instances", n_)}},
        {Kind::kLayout, "FSDP", 1, dense_, {"parallel.fsdp=true", "parallel.bucket_elements=20000"}},
        {Kind::kLayout,
         "offload",
         1,
         narrow_,
         {"optimizer.offload=true", "train.offload_activations=true", "parallel.bucket_elements=20000"},
         kBf16Tolerance},
        {Kind::kLayout, "tensor", n_, dense_, {tensor_, "parallel.sequence=false"}},
        {Kind::kLayout, "tensor overlap", n_, dense_, {tensor_, overlap, "parallel.peer_memory=false"}},
        // So small a model takes copy engines only where its link is said to be slow.
        {Kind::kLayout, "peer memory", n_, dense_, {tensor_, overlap, "cluster.nvlink_gb_per_s=0.01"}},
        {Kind::kLayout, "sequence in bf16", n_, narrow_, {tensor_}, kBf16Tolerance},
        {Kind::kLayout, "chunked loss", n_, dense_, {tensor_, "train.loss_chunk_tokens=24"}},
        {Kind::kLayout, "pipeline", n_, dense_, {pipeline_}},
        {Kind::kLayout, "interleaved pipeline", n_, dense_, {pipeline_, "parallel.virtual_stages=2"}},
        {Kind::kLayout, "zero-bubble pipeline", n_, dense_, {pipeline_, "parallel.schedule=zero-bubble"}},
        {Kind::kLayout, "ZB-V pipeline", n_, dense_, {pipeline_, "parallel.schedule=zb-v"}},
        {Kind::kLayout, "context", n_, dense_, {context_}},
        {Kind::kLayout, "Muon", 1, muon, {"parallel.bucket_elements=20000"}},
        {Kind::kLayout,
         "Muon across tensor ranks",
         n_,
         muon,
         {tensor_, "parallel.distributed_optimizer=false"}},
        {Kind::kLayout, "QK-clip", n_, With(dense_, {"optimizer.qk_clip=0.01"}), {tensor_}},
        {Kind::kLayout,
         "frozen layers",
         n_,
         With(dense_, {"optimizer.frozen=embedding.*,layers.0.*"}),
         {pipeline_}},
    };
  }

  std::vector<SelftestTrial> Layers() const {
    // Each token goes to every expert, so no rounding can change a choice.
    const Settings sparse = With(dense_, {Set("model.moe.experts", 2 * n_), Set("model.moe.top_k", 2 * n_),
                                          "model.moe.balance_loss=0.1"});
    const std::string expert = Set("parallel.expert", n_);
    const std::string exact = "parallel.expert_dispatch=all-to-all";
    const std::string overlapped = "parallel.expert_dispatch=overlapped";
    const int64_t wide = WideGroupFor(world_);
    return {
        {Kind::kLayout,
         "windows in bf16",
         n_,
         With(narrow_, {"model.window=12", "model.layer_types=sliding_attention,full_attention"}),
         {context_},
         kBf16Tolerance},
        {Kind::kLayout, "context all-to-all", n_, dense_, {context_, Set("parallel.context_inner", n_)}},
        {Kind::kLayout,
         "QK norm across tensor ranks",
         n_,
         With(dense_, {"model.qk_norm=true", "model.qk_norm_scope=all"}),
         {tensor_}},
        // The epsilon keeps the norm of a head that is nearly zero from blowing rounding up.
        {Kind::kLayout,
         "Gated DeltaNet across context ranks",
         n_,
         With(dense_,
              {"model.layers=2", "model.layer_types=linear_attention,full_attention",
               Set("model.delta_net.key_heads", n_), Set("model.delta_net.value_heads", 2 * n_),
               "model.delta_net.key_size=16", "model.delta_net.value_size=16", "model.norm_epsilon=1e-2"}),
         {context_}},
        {Kind::kLayout, "experts", n_, sparse, {expert, exact}},
        {Kind::kLayout,
         "experts, overlapped",
         n_,
         sparse,
         {expert, overlapped, "parallel.peer_memory=false"}},
        {Kind::kLayout,
         "experts by peer memory",
         n_,
         sparse,
         {expert, overlapped, "cluster.nvlink_gb_per_s=0.01"}},
        {Kind::kLayout,
         "experts in a wide group",
         wide,
         With(sparse, {Set("model.moe.experts", wide), Set("model.moe.top_k", wide)}),
         {Set("parallel.expert", wide), exact}},
        {Kind::kLayout,
         "experts and tensor",
         n_ * n_,
         sparse,
         {tensor_, expert, "parallel.expert_dispatch=all-gather"}},
        {Kind::kLayout,
         "shared expert",
         n_,
         With(sparse, {Set("model.moe.shared_ffn_hidden", 32 * n_), "model.moe.shared_gate=true"}),
         {tensor_, expert, "parallel.expert_tensor=1"}},
    };
  }

  std::vector<SelftestTrial> Runs(int64_t ranks_per_node, bool on_cpus) const {
    // A whole node's exchange is where NCCL needs most memory.
    const int64_t node = ranks_per_node > 1 ? ranks_per_node : n_;
    const Settings timed = on_cpus ? dense_ : WideModel(world_, n_);
    return {
        {Kind::kLayout, "tensor and pipeline", n_ * n_, dense_, {tensor_, pipeline_, "train.recompute=full"}},
        // The layout is that of the second start, in which each rank needs what all the others saved.
        {Kind::kResume, "save and resume", 1, dense_, {"parallel.distributed_optimizer=false"}},
        {Kind::kSpeed, "speed of data", 1, timed, {}},
        {Kind::kSpeed, "speed of tensor", n_, timed, {tensor_}},
        {Kind::kSpeed,
         "speed of experts",
         node,
         With(timed, {Set("model.moe.experts", 2 * node), Set("model.ffn_hidden", on_cpus ? 32 : 1024)}),
         {Set("parallel.expert", node), "parallel.expert_dispatch=all-to-all"}},
    };
  }

 private:
  int64_t world_;
  int64_t n_;
  std::string tensor_ = Set("parallel.tensor", n_);
  std::string pipeline_ = Set("parallel.pipeline", n_);
  std::string context_ = Set("parallel.context", n_);
  Settings dense_ = TinyModel(world_, n_);
  // Rounding adds up over the layers. The rate keeps the second step's weights, and so its gradients, close.
  Settings narrow_ = With(dense_, {"model.layers=2", "train.precision=bf16", "optimizer.lr=1e-4"});
};

}  // namespace

std::vector<SelftestTrial> Trials(int64_t world, int64_t ranks_per_node, bool on_cpus) {
  const TrialList list(world, GroupSizeFor(world));
  std::vector<SelftestTrial> trials = list.Layouts();
  for (const std::vector<SelftestTrial>& more : {list.Layers(), list.Runs(ranks_per_node, on_cpus)})
    trials.insert(trials.end(), more.begin(), more.end());
  return trials;
}

}  // namespace mplan
