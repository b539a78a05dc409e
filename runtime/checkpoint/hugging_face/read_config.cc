#include "runtime/checkpoint/hugging_face/read_config.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "schema/error.h"

namespace mplan {
namespace {

using nlohmann::json;

constexpr int64_t kMostRepeats = 1 << 12;  // Of layers or experts.
constexpr int64_t kMostExperts = 1 << 18;  // In all layers.
constexpr int64_t kLargestSize = 1 << 24;

// An object's fields, with errors that name them. Null counts as left out.
class Fields {
 public:
  explicit Fields(const json& object, std::string prefix = "")
      : object_(object), prefix_(std::move(prefix)) {}

  bool Has(const char* key) const { return object_.contains(key) && !object_.at(key).is_null(); }
  bool IsNull(const char* key) const { return object_.contains(key) && object_.at(key).is_null(); }
  json Get(const char* key, const json& fallback = nullptr) const {
    return Has(key) ? object_.at(key) : fallback;
  }

  int64_t Count(const char* key, const json& fallback, int64_t most = kLargestSize) const {
    const double value = Number(key, fallback);
    if (value < 1 || value > static_cast<double>(most) || value != std::floor(value))
      Refuse(key, fmt::format("it must be a whole number from 1 to {}", most));
    return static_cast<int64_t>(value);
  }

  double Number(const char* key, const json& fallback) const {
    const json value = Get(key, fallback);
    if (!value.is_number() || value < 0) Refuse(key, "it must be a number, and not negative");
    return value;
  }

  bool Flag(const char* key, bool fallback) const {
    const json value = Get(key, fallback);
    if (!value.is_boolean()) Refuse(key, "it must be true or false");
    return value;
  }

  void RequireDefault(const char* key, const json& value) const {
    if (Get(key, value) != value) Refuse(key, fmt::format("only {} can be trained here", value.dump()));
  }

  Fields Inner(const char* key) const {
    if (!object_.at(key).is_object()) Refuse(key, "it must be an object");
    return Fields(object_.at(key), prefix_ + key + ".");
  }

  [[noreturn]] void Refuse(const char* key, std::string_view reason) const {
    throw Error("`{}{}` is {}, but {}", prefix_, key, Has(key) ? Get(key).dump() : "not set", reason);
  }

 private:
  const json& object_;
  std::string prefix_;
};

void ReadRope(const Fields& config, Family family, json& model) {
  config.RequireDefault("partial_rotary_factor", 1);
  config.RequireDefault("rope_interleaved", false);
  model["position"] = "rope";
  model["rope_fraction"] = 1.0;
  model["rope_base"] = config.Number("rope_theta", family == Family::kMixtral ? 1e6 : 1e4);
  json& scaling = model["rope_scaling"] = {{"factor", 1.0}};
  // As in transformers, the older spelling counts if both are there.
  const char* spelling = config.Get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  if (!config.Has(spelling)) return;
  const Fields rope = config.Inner(spelling);
  rope.RequireDefault("partial_rotary_factor", 1);
  model["rope_base"] = rope.Number("rope_theta", model["rope_base"]);
  const char* type_key = rope.Has("rope_type") ? "rope_type" : "type";
  const json type = rope.Get(type_key, "default");
  if (type == "default") return;
  if (type != "llama3") rope.Refuse(type_key, R"(only "default" and "llama3" can be trained here)");
  const double factor = rope.Number("factor", nullptr);
  if (factor < 1) rope.Refuse("factor", "it must be at least 1");
  if (factor == 1) return;
  constexpr const char* kOriginal = "original_max_position_embeddings";
  scaling = {{"factor", factor},
             {"low_frequency_factor", rope.Number("low_freq_factor", nullptr)},
             {"high_frequency_factor", rope.Number("high_freq_factor", nullptr)},
             {"original_length", config.Count(kOriginal, rope.Count(kOriginal, model["seq_length"]))}};
}

bool IsQwen(Family family) { return family == Family::kQwen2 || family == Family::kQwen3; }

bool UsesWindow(const Fields& config, Family family, int64_t layers) {
  if (config.IsNull("sliding_window") || family == Family::kLlama) return false;
  if (!IsQwen(family)) return family == Family::kMistral || config.Has("sliding_window");
  if (!config.Flag("use_sliding_window", false)) return false;
  if (!config.Has("layer_types")) return config.Number("max_window_layers", 28) < static_cast<double>(layers);
  return std::ranges::any_of(config.Get("layer_types"),
                             [](const json& type) { return type != "full_attention"; });
}

void RefuseWindow(const Fields& config, Family family, const json& model) {
  if (!UsesWindow(config, family, model.at("layers"))) return;
  const int64_t window = config.Count("sliding_window", 4096);
  const int64_t length = model.at("seq_length");
  if (window >= length) return;
  throw Error(
      "`sliding_window` is {0} of {1} positions, but attention here sees the whole sequence. The two agree "
      "up to "
      "{0} tokens; if you will train on no more, set `max_position_embeddings` to that",
      window, length);
}

json ReadExperts(const Fields& config, int64_t layers) {
  config.RequireDefault("router_jitter_noise", 0);
  const int64_t experts = config.Count("num_local_experts", config.Get("num_experts", 8),
                                       std::min(kMostRepeats, kMostExperts / layers));
  return {{"experts", experts},
          {"top_k", config.Count("num_experts_per_tok", 2, experts)},
          {"every", 1},
          {"softmax", "after"},
          {"router_bias", false},
          {"router_init", "normal"},
          {"balance_loss", config.Number("router_aux_loss_coef", 0.001)},
          {"z_loss", 0.0}};
}

bool ReadLlamaBias(const Fields& config) {
  const bool attention = config.Flag("attention_bias", false);
  if (attention == config.Flag("mlp_bias", false)) return attention;
  throw Error(
      "`attention_bias` and `mlp_bias` differ, but here the attention's output and the feed-forward layers "
      "have "
      "biases either both or neither");
}

// These classes give it to their embedding as `padding_idx`, which counts from the end if it is negative.
void ReadPadToken(const Fields& config, json& model) {
  if (!config.Has("pad_token_id")) return;
  const json id = config.Get("pad_token_id");
  if (!id.is_number_integer()) config.Refuse("pad_token_id", "it must be a whole number");
  const int64_t vocab = model.at("vocab");
  // An id beyond the table has no row to spare.
  if (const double row = id; row < static_cast<double>(-vocab) || row >= static_cast<double>(vocab)) return;
  model["pad_token"] = (id.get<int64_t>() + vocab) % vocab;
}

struct Defaults {
  int64_t vocab;
  int64_t ffn_hidden;
  int64_t positions;
  int64_t kv_heads;  // 0 for as many as there are heads.
};

Defaults DefaultsOf(Family family) {
  if (family == Family::kLlama)
    return {.vocab = 32000, .ffn_hidden = 11008, .positions = 2048, .kv_heads = 0};
  if (IsQwen(family)) return {.vocab = 151936, .ffn_hidden = 22016, .positions = 32768, .kv_heads = 32};
  return {.vocab = 32000, .ffn_hidden = 14336, .positions = 131072, .kv_heads = 8};
}

json ReadLlamaLike(const Fields& config, Family family) {
  if (config.Get("hidden_act") != "swish") config.RequireDefault("hidden_act", "silu");
  const bool is_qwen3 = family == Family::kQwen3;
  // It would give the attention's output a bias, and not the feed-forward layers.
  if (is_qwen3) config.RequireDefault("attention_bias", false);
  const Defaults defaults = DefaultsOf(family);
  const int64_t hidden = config.Count("hidden_size", 4096);
  const int64_t heads = config.Count("num_attention_heads", 32);
  const bool ungrouped = defaults.kv_heads == 0 || config.IsNull("num_key_value_heads");
  const bool bias = family == Family::kLlama && ReadLlamaBias(config);
  json model = {{"layers", config.Count("num_hidden_layers", 32, kMostRepeats)},
                {"hidden", hidden},
                {"heads", heads},
                {"kv_heads", config.Count("num_key_value_heads", ungrouped ? heads : defaults.kv_heads)},
                {"head_size", config.Count("head_dim", is_qwen3 ? 128 : hidden / heads)},
                {"ffn_hidden", config.Count("intermediate_size", defaults.ffn_hidden)},
                {"vocab", config.Count("vocab_size", defaults.vocab)},
                {"seq_length", config.Count("max_position_embeddings", defaults.positions)},
                {"norm", "rmsnorm"},
                {"norm_epsilon", config.Number("rms_norm_eps", family == Family::kMixtral ? 1e-5 : 1e-6)},
                {"activation", "swiglu"},
                {"bias", bias},
                {"qkv_bias", bias || family == Family::kQwen2},
                {"qk_norm", is_qwen3},
                {"tie_embeddings", config.Flag("tie_word_embeddings", false)},
                {"hidden_dropout", 0.0},
                {"attention_dropout", config.Number("attention_dropout", 0)}};
  ReadPadToken(config, model);
  ReadRope(config, family, model);
  RefuseWindow(config, family, model);
  if (family == Family::kMixtral) model["moe"] = ReadExperts(config, model.at("layers"));
  return model;
}

const char* ReadGelu(const Fields& config) {
  const json name = config.Get("activation_function", "gelu_new");
  if (name == "gelu" || name == "gelu_python") return "gelu";
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return "gelu_tanh";
  config.Refuse("activation_function", "only GELU and its tanh form can be trained here");
}

json ReadGpt2(const Fields& config) {
  config.RequireDefault("scale_attn_weights", true);
  config.RequireDefault("scale_attn_by_inverse_layer_idx", false);
  config.RequireDefault("add_cross_attention", false);
  // Its class takes the other families' names too, and prefers them.
  const int64_t hidden = config.Count("hidden_size", config.Count("n_embd", 768));
  const int64_t heads = config.Count("num_attention_heads", config.Count("n_head", 12));
  const int64_t positions = config.Count("max_position_embeddings", config.Count("n_positions", 1024));
  return {
      {"layers", config.Count("num_hidden_layers", config.Count("n_layer", 12, kMostRepeats), kMostRepeats)},
      {"hidden", hidden},
      {"heads", heads},
      {"kv_heads", heads},
      {"head_size", hidden / heads},
      {"ffn_hidden", config.Count("n_inner", 4 * hidden)},
      {"vocab", config.Count("vocab_size", 50257)},
      {"seq_length", positions},
      {"position", "learned"},
      {"max_positions", positions},
      {"norm", "layernorm"},
      {"norm_epsilon", config.Number("layer_norm_epsilon", 1e-5)},
      {"activation", ReadGelu(config)},
      {"bias", true},
      {"qkv_bias", true},
      {"qk_norm", false},
      {"tie_embeddings", config.Flag("tie_word_embeddings", true)},
      {"hidden_dropout", config.Number("resid_pdrop", 0.1)},
      {"attention_dropout", config.Number("attn_pdrop", 0.1)}};
}

}  // namespace

ClassedModel ReadConfig(const json& config) {
  const Fields fields(config);
  const std::optional<Family> family = FamilyOf(config);
  if (!family) {
    std::vector<std::string_view> known;
    known.reserve(kFamilies.size());
    for (const Family each : kFamilies) known.push_back(ModelType(each));
    fields.Refuse("model_type", fmt::format("only these can be trained here: {}", fmt::join(known, ", ")));
  }
  if (fields.Has("quantization_config"))
    throw Error(
        "it has a `quantization_config`, and quantised weights cannot be trained; use the model's original");
  if (fields.Get("auto_map").contains("AutoModelForCausalLM")) {
    throw Error("its `auto_map` names code of its own; if that computes what {} does, remove the key",
                ClassName(*family));
  }
  fields.RequireDefault("is_causal", true);
  json model = *family == Family::kGpt2 ? ReadGpt2(fields) : ReadLlamaLike(fields, *family);
  model["init_std"] = fields.Number("initializer_range", 0.02);
  return {.family = *family, .model = std::move(model)};
}

}  // namespace mplan
