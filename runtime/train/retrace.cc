#include "runtime/train/retrace.h"

#include <algorithm>

#include "runtime/checkpoint/changes.h"
#include "runtime/checkpoint/file.h"
#include "runtime/data/datasets.h"

namespace mplan {
namespace {

using nlohmann::json;
using Paths = google::protobuf::RepeatedPtrField<std::string>;

// The training samples that its plan asked for.
int64_t RequestedBy(const Manifest& manifest, int64_t planned_samples) {
  const json& train = manifest.config.at("train");
  const int64_t steps = train.value("steps", int64_t{0});
  const int64_t batch = train.at("global_batch");
  if (steps == 0) {
    return train.value("samples", int64_t{0}) +
           train.value("tokens", int64_t{0}) / manifest.config.at("model").at("seq_length").get<int64_t>();
  }
  const json ramp = train.value("ramp_up", json::object());
  const int64_t ramp_samples = ramp.value("samples", int64_t{0});
  if (ramp_samples == 0) return steps * batch;

  const int64_t first = ramp.at("start");
  const int64_t increment = std::max<int64_t>(ramp.at("increment").get<int64_t>(), 1);
  const int64_t increments = (batch - first) / increment;
  const double samples_each = static_cast<double>(ramp_samples) / static_cast<double>(increments);
  int64_t samples = planned_samples;
  int64_t step = manifest.position.step;
  for (; step < steps && samples <= ramp_samples; ++step)
    samples += first + increment * static_cast<int64_t>(static_cast<double>(samples) / samples_each);
  return samples + std::max<int64_t>(steps - step, 0) * batch;
}

// Its plan, as far as the order goes.
pb::Plan PlanBehind(const Manifest& manifest, int64_t planned_samples, const pb::Plan& plan) {
  const json& config = manifest.config;
  const json data = config.value("data", json::object());
  pb::Plan behind = plan;
  behind.mutable_training()->set_seq_length(config.at("model").at("seq_length"));
  pb::Data& stored = *behind.mutable_data();
  stored.Clear();
  stored.set_cache_dir(plan.data().cache_dir());
  stored.set_seed(config.at("train").at("seed"));
  for (const json& path : data.value("paths", json::array())) stored.add_paths(path.get<std::string>());
  for (const json& weight : data.value("weights", json::array())) stored.add_weights(weight);
  for (const json& share : data.value("split", json::array())) stored.add_split(share);
  stored.set_cyclic(data.value("order", "") == "cyclic" && !stored.paths().empty());

  // The plan's own count is exact also where batches are rounded.
  const json planned = ConfigOf(plan);
  bool is_as_long = behind.training().seq_length() == plan.training().seq_length();
  for (const char* key : {"steps", "samples", "tokens", "global_batch", "ramp_up"})
    is_as_long &= config.at("train").value(key, json()) == planned.at("train").value(key, json());
  stored.add_requested_samples(is_as_long ? plan.data().requested_samples(0)
                                          : RequestedBy(manifest, planned_samples));
  return behind;
}

// Each path gives way to the planned one of the same file name, if there is just one.
Paths MovedByName(Paths paths, const Paths& planned) {
  const auto name_of = [](const std::string& path) {
    return std::filesystem::path(StripDatasetEnding(path)).filename();
  };
  for (std::string& path : paths) {
    if (std::ranges::count(planned, name_of(path), name_of) == 1)
      path = *std::ranges::find(planned, name_of(path), name_of);
  }
  return paths;
}

std::optional<Corpus> TryToOpen(const pb::Plan& plan) {
  try {
    return Corpus(plan);
  } catch (const Error&) {
    return std::nullopt;  // They are not there, or are others.
  }
}

History Retrace(const pb::Plan& behind, int64_t consumed, const std::string& last_sample) {
  const std::optional<Corpus> corpus = TryToOpen(behind);
  if (!corpus) return {};
  History history = {corpus->FirstLeg(Split::kTrain)};
  if (!HasEnough(history.front())) return {};
  const std::unique_ptr<Samples> samples = OpenSamples(*corpus, history, Split::kTrain);
  if (consumed > samples->size()) return {};
  std::vector<int32_t> tokens(size_t{behind.training().seq_length()} + 1);
  samples->Read(consumed - 1, tokens);
  if (Checksum(std::as_bytes(std::span(tokens))) != last_sample) return {};
  Advance(history, *samples, consumed);
  return history;
}

}  // namespace

History RetraceHistory(const Corpus& corpus, const Manifest& manifest) {
  if (!manifest.first_order) return {};
  const auto& [planned_samples, last_sample] = *manifest.first_order;
  pb::Plan behind = PlanBehind(manifest, planned_samples, corpus.plan());
  const Paths named = behind.data().paths();
  const Paths& planned = corpus.plan().data().paths();
  for (const Paths& paths : {named, MovedByName(named, planned), planned}) {
    if (paths.size() != named.size()) continue;
    *behind.mutable_data()->mutable_paths() = paths;
    if (History history = Retrace(behind, manifest.position.consumed_samples, last_sample); !history.empty())
      return history;
  }
  return {};
}

}  // namespace mplan
