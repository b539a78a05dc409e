#include "runtime/checkpoint/hugging_face/write_config.h"

#include <algorithm>
#include <string>
#include <vector>

#include "runtime/checkpoint/hugging_face/json_file.h"
#include "runtime/checkpoint/hugging_face/read_config.h"
#include "schema/error.h"

namespace mplan {
namespace {

using nlohmann::json;

// What a trained model computes does not depend on these.
constexpr std::array<std::string_view, 8> kTrainingKeys = {"seq_length",        "pad_token", "hidden_dropout",
                                                           "attention_dropout", "init_std",  "router_init",
                                                           "balance_loss",      "z_loss"};

// In the spelling that every release of transformers, and the inference servers, read.
void WriteRope(const json& model, json& config) {
  if (model.at("position") != "rope") return;
  config["rope_theta"] = model.at("rope_base");
  const json& scaling = model.at("rope_scaling");
  if (scaling.at("factor") == 1) return;
  config["rope_scaling"] = {{"rope_type", "llama3"},
                            {"factor", scaling.at("factor")},
                            {"low_freq_factor", scaling.at("low_frequency_factor")},
                            {"high_freq_factor", scaling.at("high_frequency_factor")},
                            {"original_max_position_embeddings", scaling.at("original_length")}};
}

json WriteLlamaLike(const json& model, Family family) {
  json config = {{"num_hidden_layers", model.at("layers")},
                 {"hidden_size", model.at("hidden")},
                 {"num_attention_heads", model.at("heads")},
                 {"num_key_value_heads", model.at("kv_heads")},
                 {"head_dim", model.at("head_size")},
                 {"intermediate_size", model.at("ffn_hidden")},
                 {"max_position_embeddings", model.at("seq_length")},
                 {"hidden_act", "silu"},
                 {"rms_norm_eps", model.at("norm_epsilon")},
                 {"attention_dropout", model.at("attention_dropout")}};
  WriteRope(model, config);
  if (family == Family::kLlama) {
    config["attention_bias"] = config["mlp_bias"] = model.at("bias") == true || model.at("qkv_bias") == true;
  } else {
    config["sliding_window"] = nullptr;
  }
  if (family == Family::kMixtral && model.contains("moe")) {
    const json& moe = model.at("moe");
    config["num_local_experts"] = moe.at("experts");
    config["num_experts_per_tok"] = moe.at("top_k");
    config["router_aux_loss_coef"] = moe.at("balance_loss");
  }
  return config;
}

json WriteGpt2(const json& model) {
  return {{"n_layer", model.at("layers")},
          {"n_embd", model.at("hidden")},
          {"n_head", model.at("heads")},
          {"n_inner", model.at("ffn_hidden")},
          {"n_positions", model.value("max_positions", model.at("seq_length"))},
          {"activation_function", model.at("activation") == "gelu" ? "gelu" : "gelu_new"},
          {"layer_norm_epsilon", model.at("norm_epsilon")},
          {"resid_pdrop", model.at("hidden_dropout")},
          {"embd_pdrop", model.at("hidden_dropout")},
          {"attn_pdrop", model.at("attention_dropout")}};
}

// A class's nearest config, and how the model that it describes differs from the wanted one.
struct Attempt {
  Family family;
  json config;
  std::vector<std::string> differences;
  bool adds_biases = false;
};

// A key that this file does not know is a difference, so that no new option is dropped unnoticed.
void Compare(const json& wanted, const json& got, const std::string& table, Attempt& attempt) {
  for (const auto& [key, value] : wanted.items()) {
    const json other = got.value(key, json());
    const std::string name = fmt::format("{}.{}", table, key);
    if (value == other || std::ranges::count(kTrainingKeys, key) > 0) continue;
    if (value.is_object() && other.is_object()) {
      Compare(value, other, name, attempt);
    } else if ((key == "bias" || key == "qkv_bias") && other == true) {
      attempt.adds_biases = true;
    } else if (other.is_null()) {
      attempt.differences.push_back(fmt::format("no `{}`", name));
    } else {
      attempt.differences.push_back(fmt::format("`{}` = {} and not {}", name, other.dump(), value.dump()));
    }
  }
}

Attempt Try(const json& model, Family family) {
  Attempt attempt{.family = family,
                  .config = family == Family::kGpt2 ? WriteGpt2(model) : WriteLlamaLike(model, family)};
  attempt.config.update({{"model_type", ModelType(family)},
                         {"architectures", json::array({ClassName(family)})},
                         {"vocab_size", model.at("vocab")},
                         {"tie_word_embeddings", model.at("tie_embeddings")},
                         {"initializer_range", std::min(model.at("init_std").get<double>(), 1.0)}});
  Compare(model, ReadConfig(attempt.config).model, "model", attempt);
  const bool needs_even_split = family == Family::kLlama || family == Family::kGpt2;
  if (needs_even_split && model.at("hidden").get<int64_t>() % model.at("heads").get<int64_t>() != 0)
    attempt.differences.emplace_back("a `model.hidden` that `model.heads` divides");
  return attempt;
}

// The first is the one that a refusal speaks of. Qwen2 comes after Llama with zeros because transformers
// loads any tokenizer beside a Qwen2 with Qwen's rules for cutting words.
std::vector<Family> Candidates(const json& model) {
  if (model.at("position") == "learned") return {Family::kGpt2};
  if (model.contains("moe")) return {Family::kMixtral};
  if (model.value("qk_norm", false)) return {Family::kQwen3};
  return {Family::kLlama, Family::kMistral, Family::kQwen2};
}

}  // namespace

json WriteConfig(const json& model, std::optional<Family> preferred) {
  std::vector<Attempt> attempts;
  try {
    for (const Family family : Candidates(model)) attempts.push_back(Try(model, family));
  } catch (const json::exception& error) {
    throw Error("the checkpoint's [model] table cannot be read: {}", CauseOf(error));
  }
  for (const Attempt& attempt : attempts) {
    if (attempt.family == preferred && attempt.differences.empty() && !attempt.adds_biases)
      return attempt.config;
  }
  for (const Attempt& attempt : attempts) {
    if (attempt.differences.empty()) return attempt.config;
  }
  throw Error("this model cannot be exported: the nearest class in transformers, {}, has {}",
              ClassName(attempts.front().family), fmt::join(attempts.front().differences, "; "));
}

}  // namespace mplan
