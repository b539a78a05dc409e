// A pre-norm decoder, whose options cover Llama and GPT-2.

#include "compiler/model/decoder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "compiler/model/parameters.h"
#include "compiler/ops/experts.h"
#include "compiler/ops/head_norm.h"
#include "compiler/ops/ops.h"
#include "schema/plan_file.h"
#include "schema/workspace.h"

namespace mplan {
namespace {

// Llama 3 slows the waves that are longer than its first context, keeps the short ones, and
// blends between the two.
double Stretched(double frequency, const RopeScalingSpec& scaling) {
  if (scaling.factor == 1) return frequency;
  const double turns = static_cast<double>(scaling.original_length) * frequency / (2 * std::numbers::pi);
  const double kept =
      (turns - scaling.low_frequency_factor) / (scaling.high_frequency_factor - scaling.low_frequency_factor);
  return std::lerp(frequency / scaling.factor, frequency, std::clamp(kept, 0.0, 1.0));
}

std::vector<float> RopeFrequencies(const ModelSpec& model) {
  std::vector<float> frequencies;
  const double span = std::floor(static_cast<double>(model.head_size) * model.rope_fraction);
  for (int64_t i = 0; i < model.RotatedColumns(); i += 2) {
    const double frequency = std::pow(model.rope_base, -static_cast<double>(i) / span);
    frequencies.push_back(static_cast<float>(Stretched(frequency, model.rope_scaling)));
  }
  return frequencies;
}

pb::Nonlinearity NonlinearityOf(ActivationKind kind) {
  if (kind == ActivationKind::kSwiGlu) return pb::SWIGLU;
  return kind == ActivationKind::kGelu ? pb::GELU : pb::GELU_TANH;
}

// The tokens that an expert takes from one sequence; 0 for all.
int64_t Capacity(const ModelSpec& model) {
  const double even_share =
      static_cast<double>(model.seq_length * model.moe.top_k) / static_cast<double>(model.moe.experts);
  // A factor such as 1.1 is not exact in binary, and must not round a whole number up.
  const double capacity = std::ceil(model.moe.capacity_factor * even_share * (1 - 1e-12));
  return capacity < static_cast<double>(model.seq_length) ? static_cast<int64_t>(capacity) : 0;
}

class Decoder {
 public:
  Decoder(Module& module, Code& code, TensorId rope_table, bool training)
      : b_(module, code), model_(module.spec.model), rope_table_(rope_table), training_(training) {}

  void Build(const DecoderWeights& weights) {
    const Samples samples = FetchBatch(At("batch"), b_.module().spec.train.micro_batch, model_.seq_length);
    batch_ = SplitBatch(b_, samples);
    SeparateDocuments(samples);

    b_.Enter(kEmbeddingLayer);
    TensorId x = Embed(At("embedding"), batch_.tokens, weights.embedding, model_.pad_token);
    if (weights.positions != kNoTensor)
      x = Add(b_, Embed(At("positions"), batch_.positions, weights.positions), x);
    x = Dropped("embedding_dropout", x);

    for (int layer = 0; layer < model_.layers; ++layer) {
      b_.Enter(layer);
      scope_ = fmt::format("layers.{}.", layer);
      x = FeedForward(SelfAttention(x, weights.layers[layer]), weights.layers[layer], layer);
    }

    b_.Enter(static_cast<int>(model_.layers));
    scope_.clear();
    const TensorId logits =
        Project("logits", Normalise("final_norm", x, weights.final_norm), {.matrix = weights.head});
    const TensorId losses = CrossEntropy(At("loss"), logits, batch_.labels, ignored_, model_.vocab);
    ColumnSum(b_, losses, b_.module().loss_total).set_accumulation(pb::Op::ADD_AFTER_FIRST);
    if (ignored_ != kNoTensor)
      ColumnSum(At("ignored"), ignored_, b_.module().ignored_total).set_accumulation(pb::Op::ADD_AFTER_FIRST);
  }

 private:
  void SeparateDocuments(Samples samples) {
    const DocumentSpec& wanted = b_.module().spec.data.documents;
    if (!wanted.Matter()) return;
    const Documents documents = FindDocuments(At("documents"), samples.samples, wanted.end_token);
    if (wanted.reset_positions) batch_.positions = documents.positions;
    if (wanted.reset_attention) document_positions_ = documents.positions;
    if (wanted.mask_end_loss) ignored_ = documents.ends;
  }

  TensorId NormaliseHeads(TensorId qkv, const LayerWeights& weights) {
    pb::HeadNorm op;
    op.set_x(qkv);
    op.set_query_gain(weights.query_norm.gain);
    op.set_query_shift(weights.query_norm.shift);
    op.set_key_gain(weights.key_norm.gain);
    op.set_key_shift(weights.key_norm.shift);
    pb::HeadNormShape& shape = *op.mutable_shape();
    shape.set_query_heads(model_.heads);
    shape.set_key_heads(model_.kv_heads);
    shape.set_head_size(model_.head_size);
    shape.set_centred(model_.norm == NormKind::kLayer);
    shape.set_epsilon(static_cast<float>(model_.norm_epsilon));
    return HeadNorm(At("qk_norm"), op);
  }

  TensorId SelfAttention(TensorId x, const LayerWeights& weights) {
    TensorId qkv = Project("qkv", Normalise("attention_norm", x, weights.attention_norm), weights.qkv);
    if (model_.qk_norm) qkv = NormaliseHeads(qkv, weights);
    if (rope_table_ != kNoTensor) {
      qkv = Rope(At("rope"), qkv, batch_.positions, rope_table_, model_.heads + model_.kv_heads,
                 model_.RotatedColumns() < model_.head_size ? model_.head_size : 0);
    }
    pb::AttentionShape shape;
    shape.set_batch(b_.module().spec.train.micro_batch);
    shape.set_heads(model_.heads);
    shape.set_kv_heads(model_.kv_heads);
    shape.set_head_size(model_.head_size);
    if (training_ && model_.attention_dropout > 0)
      *shape.mutable_dropout() = Mask("attention", model_.attention_dropout);
    const TensorId mixed =
        Attention(At("attention"), qkv, kNoTensor, batch_.token_ids, shape, document_positions_);
    const TensorId branch =
        Dropped("attention_dropout", Project("attention_out", mixed, weights.attention_out));
    return Add(At("middle"), branch, x);
  }

  TensorId FeedForward(TensorId x, const LayerWeights& weights, int layer) {
    const TensorId normal = Normalise("mlp_norm", x, weights.mlp_norm);
    const TensorId answer =
        model_.moe.InLayer(layer) ? Experts(normal, weights, layer) : Mlp(normal, weights);
    const TensorId branch = Dropped("mlp_dropout", answer);
    return Add(At("out"), branch, x);
  }

  TensorId Mlp(TensorId x, const LayerWeights& weights) {
    const TensorId wide = Project("mlp_in", x, weights.mlp_in);
    const TensorId active = Activation(At("activation"), wide, NonlinearityOf(model_.activation));
    return Project("mlp_out", active, weights.mlp_out);
  }

  TensorId Experts(TensorId x, const LayerWeights& weights, int layer) {
    const MoeSpec& moe = model_.moe;
    // In 16 bits, near scores would often tie.
    const Router router = {Linear(At("router"), x, weights.router.matrix, pb::F32), weights.router.bias,
                           batch_.token_ids};
    const TensorId choices = ChooseExperts(At("choices"), router, moe.top_k);
    const Assignment assigned =
        AssignRows(At("assignment"), choices, batch_.token_ids, moe.experts, Capacity(model_),
                   training_ ? RouterSums(layer, 0, moe.experts + 1) : kNoTensor);
    const bool with_losses = training_ && b_.module().plan.training().routing().has_losses();
    const Gating gating = Gate(At("gate"), router, choices, assigned.demand,
                               moe.softmax == RouterSoftmax::kBefore, with_losses);
    if (with_losses)
      ColumnSum(b_, gating.losses, RouterSums(layer, moe.experts + 1, 2)).set_accumulation(pb::Op::ADD);

    TensorId rows = Permute(At("sorted"), x, assigned.rows);
    rows = GroupedLinear(At("mlp_in"), rows, assigned.offsets, weights.mlp_in.matrix, weights.mlp_in.bias);
    rows =
        Activation(At("activation"), rows, NonlinearityOf(model_.activation), UsedRows(b_, assigned.offsets));
    rows = GroupedLinear(At("mlp_out"), rows, assigned.offsets, weights.mlp_out.matrix, weights.mlp_out.bias);
    return Combine(At("combined"), rows, assigned.rows, gating.weights);
  }

  TensorId RouterSums(int layer, int64_t first, int64_t count) {
    return b_.tensors().Columns(b_.tensors().Rows(b_.module().router_sums, layer / model_.moe.every, 1),
                                first, count);
  }

  TensorId Project(const std::string& name, TensorId x, const LinearWeights& weights) {
    const TensorId product = Linear(At(name), x, weights.matrix, b_.TypeOf(x).dtype);
    return weights.bias != kNoTensor ? AddBias(At(name + "_biased"), product, weights.bias) : product;
  }

  TensorId Normalise(const std::string& name, TensorId x, const NormWeights& weights) {
    return Norm(At(name), x, weights.gain, weights.shift, model_.norm == NormKind::kLayer,
                static_cast<float>(model_.norm_epsilon));
  }

  TensorId Dropped(const std::string& name, TensorId x) {
    if (!training_ || model_.hidden_dropout == 0) return x;
    return Dropout(At(name), x, batch_.token_ids, Mask(name, model_.hidden_dropout));
  }

  pb::Dropout Mask(const std::string& name, double probability) {
    pb::Dropout dropout;
    dropout.set_probability(static_cast<float>(probability));
    dropout.set_key(Hash(scope_ + name, b_.module().spec.train.seed));
    return dropout;
  }

  Builder& At(const std::string& name) { return b_.Named(scope_ + name); }

  Builder b_;
  const ModelSpec& model_;
  TensorId rope_table_;
  bool training_;
  Batch batch_;
  TensorId document_positions_ = kNoTensor;  // If attention stays within documents.
  TensorId ignored_ = kNoTensor;             // If the loss is masked.
  std::string scope_;
};

// For one token, in the mean layer. Routers are not counted.
double MultipliesInLayer(const ModelSpec& model) {
  int64_t mlp_widths = 0;
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    const bool has_experts = model.moe.InLayer(layer);
    mlp_widths += MlpWidth(model, has_experts) * (has_experts ? model.moe.top_k : 1);
  }
  const int64_t matrices = model.activation == ActivationKind::kSwiGlu ? 3 : 2;
  const int64_t attention =
      (2 * model.hidden * (model.heads + model.kv_heads) + model.seq_length * model.heads) * model.head_size;
  return static_cast<double>(attention) +
         static_cast<double>(matrices * model.hidden * mlp_widths) / static_cast<double>(model.layers);
}

void DescribeRouting(Module& module) {
  const MoeSpec& moe = module.spec.model.moe;
  pb::Routing& routing = *module.plan.mutable_training()->mutable_routing();
  routing.set_experts(moe.experts);
  routing.set_top_k(moe.top_k);
  routing.set_layers(module.spec.model.layers / moe.every);
  routing.set_has_losses(moe.balance_loss > 0 || moe.z_loss > 0);
  module.router_sums =
      module.tensors.New("router_sums", {pb::F32, routing.layers(), moe.experts + 3}, pb::Buffer::STATE);
}

double MultipliesInHead(const ModelSpec& model) { return static_cast<double>(model.hidden * model.vocab); }

}  // namespace

void BuildDecoder(Module& module) {
  const ModelSpec& model = module.spec.model;
  module.state = module.tensors.New("state", {pb::U8, 1, kStepStateBytes}, pb::Buffer::STATE);
  const bool masks_loss = module.spec.data.documents.mask_end_loss;
  module.totals = module.tensors.New("totals", {pb::F32, 1, masks_loss ? 3 : 2}, pb::Buffer::STATE);
  module.loss_total = module.tensors.Columns(module.totals, 0, 1);
  if (masks_loss) module.ignored_total = module.tensors.Columns(module.totals, 1, 1);
  module.plan.mutable_training()->set_flops_per_token(FlopsPerToken(model));

  if (model.moe.experts > 0) DescribeRouting(module);

  const DecoderWeights weights = DeclareWeights(module);
  Builder setup(module, module.setup);
  const TensorId rope_table =
      model.position == PositionKind::kRope
          ? RopeTable(setup.Named("rope_table"), model.seq_length, RopeFrequencies(model))
          : kNoTensor;

  Stage& stage = module.stages.emplace_back(Stage{.layers = static_cast<int>(model.layers)});
  Decoder(module, stage.training.code, rope_table, /*training=*/true).Build(weights);
  if (module.Evaluates())
    Decoder(module, stage.evaluation.code, rope_table, /*training=*/false).Build(weights);
}

double FlopsPerToken(const ModelSpec& model) {
  return 6 * (static_cast<double>(model.layers) * MultipliesInLayer(model) + MultipliesInHead(model));
}

double HeadCostInLayers(const ModelSpec& model) { return MultipliesInHead(model) / MultipliesInLayer(model); }

}  // namespace mplan
