#include "schema/plan_upgrade.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "schema/error.h"
#include "schema/schedule.h"

namespace mplan {
namespace {

using nlohmann::json;

// The keys that such a plan can have, but for those without an effect. After `=` stands the value that some
// of those releases implied.
constexpr std::array<std::pair<pb::ConfigKey::Effect, const char*>, 3> kKeys = {{
    {pb::ConfigKey::MODEL,
     "model.layers model.hidden model.heads model.kv_heads model.head_size model.ffn_hidden model.vocab "
     "model.norm model.activation model.bias model.qkv_bias model.qk_norm=false model.tie_embeddings "
     "model.position model.max_positions model.moe.experts=0 model.moe.top_k model.moe.every "
     "model.moe.dense_ffn_hidden model.moe.softmax model.moe.router_bias"},
    {pb::ConfigKey::ADAPTABLE,
     "model.norm_epsilon model.rope_base model.rope_fraction=1.0 model.rope_scaling.factor "
     "model.rope_scaling.low_frequency_factor model.rope_scaling.high_frequency_factor "
     "model.rope_scaling.original_length"},
    {pb::ConfigKey::TRAINING,
     "model.seq_length model.hidden_dropout model.attention_dropout model.init_std model.moe.router_init "
     "model.moe.balance_loss model.moe.z_loss model.moe.capacity_factor model.moe.experts_per_rank "
     "train.steps "
     "train.samples train.tokens train.global_batch train.ramp_up.samples train.precision data.weights "
     "data.order=\"single\" data.documents.reset_positions=false data.documents.reset_attention=false "
     "data.documents.mask_end_loss=false"},
}};

json Lookup(const json& config, std::string key) {
  std::ranges::replace(key, '.', '/');
  return config.value(json::json_pointer("/" + key), json());
}

void AddKey(pb::Plan& plan, const std::string& name, pb::ConfigKey::Effect effect,
            const std::string& implied) {
  pb::ConfigKey& key = *plan.add_keys();
  key.set_name(name);
  key.set_effect(effect);
  key.set_default_json(implied);
}

void AddKeys(const json& config, pb::Plan& plan) {
  for (const auto& [effect, names] : kKeys) {
    std::istringstream words(names);
    for (std::string word; words >> word;) {
      const size_t equals = word.find('=');
      const std::string name = word.substr(0, equals);
      const json value = Lookup(config, name);
      if (equals != std::string::npos) {
        AddKey(plan, name, effect, word.substr(equals + 1));
      } else {
        AddKey(plan, name, value.is_null() ? pb::ConfigKey::NONE : effect, value.dump());
      }
    }
  }
  const json optimizer = config.value("optimizer", json::object());
  for (const auto& [name, value] : optimizer.items()) {
    if (!value.is_object()) AddKey(plan, "optimizer." + name, pb::ConfigKey::TRAINING, "null");
  }
}

// From the keys PREFIXsteps, PREFIXsamples and PREFIXtokens.
std::optional<pb::Duration> DurationAt(const json& config, const std::string& prefix) {
  for (const auto& [unit, name] :
       {std::pair(pb::Duration::STEPS, "steps"), std::pair(pb::Duration::SAMPLES, "samples"),
        std::pair(pb::Duration::TOKENS, "tokens")}) {
    const json count = Lookup(config, prefix + name);
    if (!count.is_number_unsigned() || count == 0) continue;
    pb::Duration duration;
    duration.set_unit(unit);
    duration.set_count(count);
    return duration;
  }
  return std::nullopt;
}

void AddDurations(const json& config, pb::Plan& plan) {
  pb::Duration& length = *plan.mutable_training()->mutable_length();
  length.set_count(TotalSteps(plan.training()));
  length = DurationAt(config, "train.").value_or(length);
  pb::LearningRate& rate = *plan.mutable_optimizer()->mutable_rate();
  *rate.mutable_length() = DurationAt(config, "optimizer.decay_").value_or(length);
  *rate.mutable_warmup() = DurationAt(config, "optimizer.warmup_").value_or(pb::Duration());
  rate.set_warmup_fraction(config.value("/optimizer/warmup_fraction"_json_pointer, 0.0));
  if (const auto final_decay = DurationAt(config, "optimizer.wsd_decay_");
      final_decay && Lookup(config, "optimizer.schedule") == "wsd")
    *rate.mutable_final_decay() = *final_decay;
}

}  // namespace

void UpgradePlan(pb::Plan& plan) {
  constexpr double kMinutes = 30;
  if (!plan.keys().empty()) return;
  const json config = json::parse(plan.config_json(), nullptr, /*allow_exceptions=*/false);
  if (!config.is_object()) return;
  try {
    AddKeys(config, plan);
    AddDurations(config, plan);
  } catch (const json::exception& error) {
    throw Error("its config is malformed: {}", error.what());
  }
  if (!plan.checkpointing().dir().empty()) plan.mutable_checkpointing()->set_minutes(kMinutes);
}

}  // namespace mplan
