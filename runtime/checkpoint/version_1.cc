#include "runtime/checkpoint/version_1.h"

#include "runtime/checkpoint/position.h"

namespace mplan {

using nlohmann::json;

void UpgradeVersion1(json& manifest) {
  json& position = manifest.at("position");
  const json& config = manifest.at("config");
  const int64_t length = ToCount(config.at("model").value("seq_length", json(1)), INT32_MAX);
  if (length == 0) throw Malformed("its `seq_length` is 0");
  const int64_t most_samples = INT64_MAX / 2 / length;
  const int64_t step = ToCount(position.at("step"));
  const int64_t samples = ToCount(position.at("consumed_samples"), most_samples);
  position["consumed_tokens"] = samples * length;
  position["trained_tokens"] = ToCount(position.at("trained_samples"), most_samples) * length;
  position["stretches"] = step == 0 ? json::array() : json::array({{step, samples, samples * length}});
  position["history"] = json::array();
  if (position.contains("loss_scale")) position["loss_scale"]["stuck_steps"] = 0;
  manifest["retention"] = {{"timed", false}, {"permanent", true}};
  if (!manifest.at("has_optimizer")) return;

  const json& train = config.at("train");
  const auto count = [&train](const char* key) { return ToCount(train.value(key, json(0)), INT64_MAX / 2); };
  manifest["retention"]["permanent"] =
      count("steps") > 0 ? step >= count("steps")
                         : samples + count("global_batch") > count("samples") + count("tokens") / length;
  manifest["first_order"] = {{"planned_samples", position.at("planned_samples")},
                             {"last_sample", position.at("last_sample")}};
}

}  // namespace mplan
