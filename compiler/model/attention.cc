#include "compiler/model/attention.h"

#include <cmath>

#include "compiler/model/rope.h"

namespace mplan {
namespace {

std::variant<PlainHeads, LatentHeads> DeclareHeads(Module& module, const LayerPlace& place) {
  if (module.spec.model.HasMla()) return LatentHeads(module, place);
  return PlainHeads(module, place);
}

}  // namespace

PlainHeads::PlainHeads(Module& module, const LayerPlace& place) : model_(module.spec.model) {
  const std::string& scope = place.scope;
  const int64_t queries = model_.heads * model_.head_size;
  const int64_t keys = model_.kv_heads * model_.head_size;
  const bool fused = !module.spec.optimizer.muon.split_qkv;
  qkv_ = LinearLayer::ColumnParallel(
      module, scope + "qkv",
      {{scope + "query", queries}, {scope + "key", keys, fused}, {scope + "value", keys, fused}},
      model_.qkv_bias, {.head_size = model_.head_size});
  LabelPart(module, qkv_.matrix, 0, pb::Q_WEIGHTS, place.index);
  LabelPart(module, qkv_.matrix, 1, pb::K_WEIGHTS, place.index);
  if (!model_.qk_norm) return;
  const auto norm = [&](const std::string& name, int64_t all) {
    return model_.qk_norm_scope == QkNormScope::kHead
               ? NormLayer::Declare(module, scope + name, model_.head_size)
               : NormLayer::Declare(module, scope + name, all, Weight::Parallel::kColumn);
  };
  query_norm_ = norm("query_norm", queries);
  key_norm_ = norm("key_norm", keys);
}

Heads PlainHeads::Apply(Forward& pass, TensorId x, TensorId rope_table) const {
  TensorId qkv = qkv_.Apply(pass, "qkv", x);
  if (model_.qk_norm)
    qkv = model_.qk_norm_scope == QkNormScope::kHead ? NormalizeEachHead(pass, qkv)
                                                     : NormalizeAllHeads(pass, qkv);
  return Cut(pass, Rotate(pass, "rope", qkv, rope_table, model_.heads + model_.kv_heads, model_.head_size));
}

void PlainHeads::Clip(Module& module, int row) const {
  const int64_t group = model_.heads / model_.kv_heads;
  for (const TensorId weight : {qkv_.matrix, qkv_.bias}) {
    if (weight == kNoTensor) continue;
    for (const size_t part : {0, 1}) {
      module.clipped.push_back({.parameter = ParameterOf(module, weight, part),
                                .layer = row,
                                .is_bias = weight == qkv_.bias,
                                .group_heads = group,
                                .group_rows = (part == 0 ? group : 1) * model_.head_size});
    }
  }
}

Heads PlainHeads::Cut(Forward& pass, TensorId qkv) const {
  const auto [q, kv] = Split(pass.At("q_kv"), qkv, model_.heads * model_.head_size);
  const auto [k, v] = Split(pass.At("k_v"), kv, model_.kv_heads * model_.head_size);
  return {.queries = q, .keys = k, .values = v};
}

TensorId PlainHeads::NormalizeEachHead(Forward& pass, TensorId qkv) const {
  pb::HeadNorm op;
  op.set_x(qkv);
  op.set_query_weight(query_norm_.weight);
  op.set_query_bias(query_norm_.bias);
  op.set_key_weight(key_norm_.weight);
  op.set_key_bias(key_norm_.bias);
  pb::HeadNormShape& shape = *op.mutable_shape();
  shape.set_query_heads(model_.heads);
  shape.set_key_heads(model_.kv_heads);
  shape.set_head_size(model_.head_size);
  shape.set_layer_norm(model_.norm == NormKind::kLayer);
  shape.set_zero_centered(model_.zero_centered_norm);
  shape.set_epsilon(static_cast<float>(model_.norm_epsilon));
  Build(pass.At("qk_norm"), op);
  return op.out();
}

TensorId PlainHeads::NormalizeAllHeads(Forward& pass, TensorId qkv) const {
  const Heads heads = Cut(pass, qkv);
  const TensorId queries = query_norm_.Apply(pass, "query_norm", heads.queries);
  const TensorId keys = key_norm_.Apply(pass, "key_norm", heads.keys);
  const TensorId kv = Concat(pass.At("normed_kv"), keys, heads.values);
  return Concat(pass.At("normed_qkv"), queries, kv);
}

LatentHeads::LatentHeads(Module& module, const LayerPlace& place) : model_(module.spec.model) {
  const std::string& scope = place.scope;
  const MlaSpec& mla = model_.mla;
  std::vector<Part> latents = {{scope + "kv_down", mla.kv_rank},
                               {scope + "shared_key", mla.rope_size, /*continues=*/true}};
  if (mla.query_rank > 0) {
    latents.insert(latents.begin(), {scope + "query_down", mla.query_rank});
    query_norm_ = NormLayer::Declare(module, scope + "query_down_norm", mla.query_rank);
  }
  down_ =
      LinearLayer::WithoutBias(module, scope + "latents", latents, model_.hidden, Weight::Parallel::kNone);
  kv_norm_ = NormLayer::Declare(module, scope + "kv_down_norm", mla.kv_rank);
  query_norm_.epsilon = kv_norm_.epsilon = mla.norm_epsilon;
  const std::string query = scope + (mla.query_rank > 0 ? "query_up" : "query");
  query_ = LinearLayer::WithoutBias(module, query, {{query, model_.heads * model_.head_size}},
                                    mla.query_rank > 0 ? mla.query_rank : model_.hidden,
                                    Weight::Parallel::kColumn);
  kv_ = LinearLayer::WithoutBias(module, scope + "kv",
                                 {{scope + "key", model_.heads * (model_.head_size - mla.rope_size)},
                                  {scope + "value", model_.heads * mla.value_size, /*continues=*/true}},
                                 mla.kv_rank, Weight::Parallel::kColumn);
  LabelPart(module, query_.matrix, 0, pb::Q_WEIGHTS, place.index);
  LabelPart(module, kv_.matrix, 0, pb::K_WEIGHTS, place.index);
}

Heads LatentHeads::Apply(Forward& pass, TensorId x, TensorId rope_table) const {
  const MlaSpec& mla = model_.mla;
  Halves latents = {.left = x, .right = down_.Apply(pass, "latents", x)};
  if (mla.query_rank > 0) {
    latents = Split(pass.At("query_down"), latents.right, mla.query_rank);
    latents.left = query_norm_.Apply(pass, "query_down_norm", latents.left);
  }
  const TensorId queries = Rotate(pass, "rope", query_.Apply(pass, "query", latents.left), rope_table,
                                  model_.heads, model_.head_size);

  const auto [kv_latent, shared_key] = Split(pass.At("kv_down"), latents.right, mla.kv_rank);
  const TensorId kv = kv_.Apply(pass, "kv", kv_norm_.Apply(pass, "kv_down_norm", kv_latent));
  const int64_t own_size = model_.head_size - mla.rope_size;
  const auto [own_keys, values] = Split(pass.At("k_v"), kv, model_.heads * own_size);
  pb::ShareKey keys;
  keys.set_x(own_keys);
  keys.set_shared(Rotate(pass, "key_rope", shared_key, rope_table, 1, mla.rope_size));
  keys.set_own_size(own_size);
  Build(pass.At("keys"), keys);
  return {.queries = queries, .keys = keys.out(), .values = values};
}

// All heads share the rotated key, so the rotated queries take its part too.
void LatentHeads::Clip(Module& module, int row) const {
  module.clipped.push_back({.parameter = ParameterOf(module, query_.matrix, 0),
                            .layer = row,
                            .group_rows = model_.head_size,
                            .squared_rows = model_.mla.rope_size});
  module.clipped.push_back({.parameter = ParameterOf(module, kv_.matrix, 0),
                            .layer = row,
                            .group_rows = model_.head_size - model_.mla.rope_size});
}

SelfAttention::SelfAttention(Module& module, const LayerPlace& place, TensorId rope_table)
    : model_(module.spec.model),
      window_(place.spec.window),
      rope_table_(rope_table),
      heads_(DeclareHeads(module, place)) {
  const std::string& scope = place.scope;
  const int64_t outputs = model_.heads * ValueSize();
  out_ = LinearLayer::RowParallel(module, scope + "attention_out", {{scope + "attention_out", model_.hidden}},
                                  outputs);
  if (model_.attention_gate)
    gate_ = LinearLayer::ColumnParallel(module, scope + "attention_gate",
                                        {{scope + "attention_gate", outputs}}, model_.qkv_bias);
  if (model_.attention_sinks) {
    sinks_ = DeclareVector(module, scope + "attention", {{scope + "attention", model_.heads}}, ".sinks",
                           {.parallel = Weight::Parallel::kColumn}, {.deviation = model_.init_std});
  }
  if (module.spec.optimizer.qk_clip == 0) return;
  const int row = module.clipped.empty() ? 0 : module.clipped.back().layer + 1;
  if (row == 0) {
    module.largest_scores = module.tensors.New(
        "largest_scores", {pb::F32, model_.layers + model_.mtp.layers, model_.heads}, pb::Buffer::STATE);
  }
  largest_scores_ = module.tensors.Rows(module.largest_scores, row, 1);
  std::visit([&](const auto& heads) { heads.Clip(module, row); }, heads_);
}

TensorId SelfAttention::Apply(Forward& pass, TensorId x) const {
  TensorId out =
      Attend(pass, std::visit([&](const auto& heads) { return heads.Apply(pass, x, rope_table_); }, heads_));
  if (model_.attention_gate) {
    const TensorId gate = gate_.Apply(pass, "attention_gate", x);
    out = Multiply(pass.At("attention_gated"), out, gate, /*sigmoid=*/true);
  }
  return out_.Apply(pass, "attention_out", out);
}

TensorId SelfAttention::Attend(Forward& pass, const Heads& heads) const {
  pb::Attention op;
  op.set_q(heads.queries);
  op.set_k(heads.keys);
  op.set_v(heads.values);
  op.set_sinks(sinks_);
  op.set_document_positions(pass.document_positions());
  pb::AttentionShape& shape = *op.mutable_shape();
  shape.set_batch(pass.module().spec.train.micro_batch);
  shape.set_heads(model_.heads);
  shape.set_kv_heads(model_.kv_heads);
  shape.set_qk_size(model_.head_size);
  shape.set_v_size(ValueSize());
  const double scale = model_.attention_scale > 0 ? model_.attention_scale : 1 / std::sqrt(model_.head_size);
  shape.set_scale(model_.HasMla() ? scale * MlaScoreFactor(model_.rope_scaling) : scale);
  shape.set_window(window_);
  shape.set_fp8(pass.module().spec.train.fp8_attention && window_ == 0);
  if (pass.training() && model_.attention_dropout > 0) {
    *shape.mutable_dropout() = pass.Mask("attention", model_.attention_dropout);
    op.set_global_positions(pass.global_positions());
  }
  if (pass.training()) {
    op.set_largest_scores(largest_scores_);
    op.set_score_limit(static_cast<float>(pass.module().spec.optimizer.qk_clip));
  }
  Build(pass.At("attention"), op);
  return op.out();
}

}  // namespace mplan
