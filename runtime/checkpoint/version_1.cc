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
  const int64_t batch = ToCount(train.at("global_batch"), INT32_MAX);
  const int64_t steps = ToCount(train.value("steps", json(0)), most_samples / std::max<int64_t>(batch, 1));
  int64_t requested = ToCount(train.value("samples", json(0)), most_samples) +
                      ToCount(train.value("tokens", json(0)), INT64_MAX) / length;
  if (steps > 0) {
    // The plan's samples so far tell what its ramp-up left out, if that is over.
    const bool ramps = train.value("/ramp_up/samples"_json_pointer, json(0)) != 0 && step <= steps;
    requested = ramps ? ToCount(position.at("planned_samples")) + (steps - step) * batch : steps * batch;
  }
  manifest["retention"]["permanent"] = steps > 0 ? step >= steps : samples + batch > requested;
  manifest["first_order"] = {{"requested", requested}, {"last_sample", position.at("last_sample")}};
}

}  // namespace mplan
