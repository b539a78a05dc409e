#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "compiler/config/checks.h"
#include "compiler/config/layer_specs.h"
#include "schema/fp8_scale.h"

namespace mplan {
namespace {

// A size is `value * factor / ranks`, where `value` is the first key's.
void RequireMultiple(Review& review, const KeyList& keys, std::string_view what, int64_t value,
                     int64_t factor, int64_t ranks) {
  const int64_t size = value * factor / ranks;
  if (size % kFp8Multiple == 0) return;
  const int64_t step = kFp8Multiple * ranks / std::gcd(factor, kFp8Multiple * ranks);
  review.Refuse({.code = "fp8-size",
                 .keys = keys + KeyList{"train.precision"},
                 .message = fmt::format("FP8 needs sizes that are multiples of {}, but each rank has {} {}",
                                        kFp8Multiple, size, what),
                 .hints = OfferMultiples(keys.front(), value, step)});
}

void CheckMixerSizes(Review& review) {
  const ModelSpec& model = review.spec().model;
  const int64_t tensor = review.spec().parallel.tensor;
  RequireMultiple(review, {"model.head_size", "model.heads", "parallel.tensor"}, "query columns",
                  model.head_size, model.heads, tensor);
  if (model.HasMla()) {
    const MlaSpec& mla = model.mla;
    RequireMultiple(review, {"model.mla.kv_rank"}, "latent columns", mla.kv_rank, 1, 1);
    RequireMultiple(review, {"model.mla.query_rank"}, "latent columns", mla.query_rank, 1, 1);
    RequireMultiple(review, {"model.mla.rope_size"}, "shared key columns", mla.rope_size, 1, 1);
    RequireMultiple(review, {"model.mla.value_size", "model.heads", "parallel.tensor"}, "value columns",
                    mla.value_size, model.heads, tensor);
  } else {
    RequireMultiple(review, {"model.head_size", "model.kv_heads", "parallel.tensor"}, "key and value columns",
                    model.head_size, 2 * model.kv_heads, tensor);
  }
  if (!HasLayerType(model, kLinearAttention)) return;
  const DeltaNetSpec& delta = model.delta_net;
  RequireMultiple(review, {"model.delta_net.key_size", "model.delta_net.key_heads", "parallel.tensor"},
                  "query and key columns", delta.key_size, 2 * delta.key_heads, tensor);
  RequireMultiple(review, {"model.delta_net.value_size", "model.delta_net.value_heads", "parallel.tensor"},
                  "value columns", delta.value_size, delta.value_heads, tensor);
}

// MLA and multi-token prediction have layers that each tensor rank applies to its own tokens.
void CheckTokens(Review& review) {
  const Spec& spec = review.spec();
  const bool splits = spec.parallel.sequence && (spec.model.HasMla() || spec.model.mtp.layers > 0);
  const KeyList keys = {"model.seq_length", "train.micro_batch", "parallel.context"};
  RequireMultiple(review, splits ? keys + KeyList{"parallel.tensor"} : keys, "tokens in a micro-batch",
                  spec.model.seq_length, spec.train.micro_batch,
                  spec.parallel.context * (splits ? spec.parallel.tensor : 1));
}

// Only cuDNN has the kernel, and these are its limits.
void CheckFp8Attention(Review& review) {
  const Spec& spec = review.spec();
  const auto is_full = [](const LayerSpec& layer) { return layer.window == 0 && !layer.has_delta_net; };
  if (std::ranges::none_of(TrainedLayers(spec.model), is_full)) {
    review.Warn({.code = "no-effect",
                 .keys = {"train.fp8_attention", "model.window", "model.layer_types"},
                 .message = "`train.fp8_attention` has no effect, as no layer has full attention"});
    return;
  }
  const auto refuse_if = [&review](bool conflicts, const KeyList& keys, std::string_view with,
                                   std::vector<std::string> hints = {}) {
    if (!conflicts) return;
    hints.emplace_back("set `train.fp8_attention` to false here");
    review.Refuse({.code = "conflicting-keys",
                   .keys = KeyList{"train.fp8_attention"} + keys,
                   .message = fmt::format("`train.fp8_attention` has no kernel for {}", with),
                   .hints = std::move(hints)});
  };
  const int64_t size = spec.model.head_size;
  refuse_if(spec.model.HasMla(), {"model.mla.kv_rank"}, "multi-head latent attention");
  refuse_if(!spec.model.HasMla() && (size % kFp8Multiple != 0 || size > kMaxFp8AttentionHead),
            {"model.head_size"},
            fmt::format("heads of {}, only for multiples of {} up to {}", size, kFp8Multiple,
                        kMaxFp8AttentionHead));
  refuse_if(spec.model.seq_length == 1, {"model.seq_length"}, "sequences of one token");
  refuse_if(spec.model.attention_dropout > 0, {"model.attention_dropout"}, "dropout");
  refuse_if(spec.data.documents.reset_attention, {"data.documents.reset_attention"},
            "attention within documents");
  refuse_if(spec.train.deterministic, {"train.deterministic"}, "a deterministic run");
  refuse_if(spec.optimizer.qk_clip > 0, {"optimizer.qk_clip"}, "QK-clip");
  refuse_if(
      spec.parallel.context > spec.parallel.context_inner, {"parallel.context", "parallel.context_inner"},
      "context parallelism, unless all of it is Ulysses",
      {fmt::format("set `parallel.context_inner` to {}, if the heads allow it", spec.parallel.context)});
  refuse_if(spec.cluster.gpu_arch == GpuArchitecture::kAda, {"cluster.gpu_arch", "cluster.profile"},
            "GPUs before the H100");
}

}  // namespace

// The user's key overrides the other one of a profile, as any hardware key does.
void SettleArchitecture(Review& review) {
  ClusterSpec& cluster = review.spec().cluster;
  if (cluster.gpu_fp8 == (cluster.gpu_arch != GpuArchitecture::kAmpere)) return;
  const bool chose_architecture = review.IsUsers("cluster.gpu_arch");
  if (chose_architecture == review.IsUsers("cluster.gpu_fp8")) {
    review.Refuse({.code = "conflicting-keys",
                   .keys = {"cluster.gpu_fp8", "cluster.gpu_arch"},
                   .message =
                       "`cluster.gpu_fp8` contradicts `cluster.gpu_arch`: Ampere has no FP8 arithmetic, "
                       "and the later architectures have it",
                   .hints = {"remove `cluster.gpu_fp8`, which follows from the architecture"}});
    review.Doubt("cluster.gpu_fp8");
  } else if (chose_architecture) {
    cluster.gpu_fp8 = !cluster.gpu_fp8;
  } else {
    cluster.gpu_arch = cluster.gpu_fp8 ? GpuArchitecture::kHopper : GpuArchitecture::kAmpere;
  }
}

void CheckFp8(Review& review) {
  const Spec& spec = review.spec();
  if (spec.train.precision != Precision::kFp8) return;
  if (!spec.cluster.gpu_fp8) {
    review.Refuse({.code = "no-fp8",
                   .keys = {"train.precision", "cluster.gpu_fp8", "cluster.gpu_arch", "cluster.profile"},
                   .message = "this cluster's GPUs have no FP8 arithmetic, which came with the H100 and L40",
                   .hints = {"set `train.precision` to \"bf16\""}});
  } else if (spec.train.fp8_recipe == Fp8Recipe::kBlockwise &&
             spec.cluster.gpu_arch != GpuArchitecture::kHopper) {
    review.Refuse({.code = "no-fp8",
                   .keys = {"train.fp8_recipe", "cluster.gpu_arch", "cluster.profile"},
                   .message = "blockwise FP8 has kernels only for Hopper GPUs, such as the H100 and H200",
                   .hints = {"set `train.fp8_recipe` to \"delayed\""}});
  }
  const ModelSpec& model = spec.model;
  const int64_t tensor = spec.parallel.tensor;
  RequireMultiple(review, {"model.hidden"}, "hidden columns", model.hidden, 1, 1);
  CheckMixerSizes(review);
  if (model.moe.experts == 0) {
    RequireMultiple(review, {"model.ffn_hidden", "parallel.tensor"}, "MLP columns", model.ffn_hidden, 1,
                    tensor);
  } else if (model.moe.MixesLayers()) {
    RequireMultiple(review, {"model.moe.dense_ffn_hidden", "parallel.tensor"}, "MLP columns",
                    model.moe.dense_ffn_hidden, 1, tensor);
  }
  RequireMultiple(review, {"model.moe.shared_ffn_hidden", "parallel.tensor"}, "shared expert columns",
                  model.moe.shared_ffn_hidden, 1, tensor);
  CheckTokens(review);
  if (spec.train.fp8_head && spec.train.loss_chunk_tokens < kFp8Multiple) {
    review.Refuse(
        {.code = "fp8-size",
         .keys = {"train.loss_chunk_tokens", "train.fp8_head"},
         .message = fmt::format("an FP8 output layer needs chunks of at least {} tokens", kFp8Multiple),
         .hints = {fmt::format("set `train.loss_chunk_tokens` to {} or more", kFp8Multiple)}});
  }
  if (spec.train.fp8_attention) CheckFp8Attention(review);
}

}  // namespace mplan
