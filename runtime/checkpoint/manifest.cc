#include "runtime/checkpoint/manifest.h"

#include <charconv>

#include "runtime/checkpoint/safetensors.h"
#include "runtime/checkpoint/version_1.h"
#include "schema/secrets.h"
#include "support/json_nesting.h"
#include "support/units.h"

namespace mplan {
namespace {

using nlohmann::json;

// Room for some forty million parts.
constexpr int64_t kLargestManifest = kGiB;

void CheckSize(int64_t bytes, const std::filesystem::path& path) {
  if (bytes > kLargestManifest)
    throw Damage(path,
                 fmt::format("it is larger than a manifest's limit of {} GiB", kLargestManifest / kGiB));
}

// In every version, the first line holds the checksum of all the bytes after it.
std::string FirstLine(std::string_view rest) {
  return fmt::format("{{\"checksum\": \"{}\",\n", Checksum(rest));
}

json ToJson(const Retention& retention) {
  return {{"timed", retention.timed},
          {"permanent", retention.permanent},
          {"loss", retention.loss},
          {"lowest_loss", retention.lowest_loss}};
}

Retention ToRetention(const json& object) {
  return {.timed = object.at("timed"),
          .permanent = object.at("permanent"),
          .loss = object.value("loss", 0.0),
          .lowest_loss = object.value("lowest_loss", 0.0)};
}

// One line for each shard and parameter: the library's indentation would give every number its own.
std::string Encode(const Manifest& manifest) {
  const auto dump = [](const json& value) {
    return value.dump(-1, ' ', false, json::error_handler_t::replace);
  };
  std::vector<std::string> shards;
  shards.reserve(manifest.shards.size());
  for (const Manifest::Shard& shard : manifest.shards)
    shards.push_back(dump({{"bytes", shard.bytes}, {"header_checksum", shard.header_checksum}}));
  std::vector<std::string> parameters;
  for (const auto& [name, whole] : manifest.shapes) {
    json parts = json::array();
    for (const auto& [shard, box] : manifest.parts.at(name))
      parts.push_back({shard, box.row, box.col, box.rows, box.cols});
    parameters.push_back(dump({{"name", name},
                               {"rows", whole.rows},
                               {"cols", whole.cols},
                               {"parts", parts},
                               {"state", manifest.state.at(name)}}));
  }
  std::string rest;
  for (const auto& [key, value] : std::initializer_list<std::pair<std::string_view, json>>{
           {"version", kCheckpointVersion},
           {"position", ToJson(manifest.position)},
           {"retention", ToJson(manifest.retention)},
           {"config", manifest.config},
           {"has_optimizer", manifest.has_optimizer},
           {"weight_type", FloatTypeName(manifest.weight_type)},
           {"origin", manifest.origin},
           {"write_seconds", manifest.write_seconds}}) {
    rest += fmt::format("\"{}\": {},\n", key, dump(value));
  }
  if (manifest.phase.index > 0) rest += fmt::format("\"phase\": {},\n", dump(ToJson(manifest.phase)));
  if (manifest.tokenizer) rest += fmt::format("\"tokenizer\": {},\n", dump(*manifest.tokenizer));
  rest += fmt::format("\"shards\": [\n{}],\n\"parameters\": [\n{}]}}\n", fmt::join(shards, ",\n"),
                      fmt::join(parameters, ",\n"));
  return FirstLine(rest) + rest;
}

Manifest Decode(const json& object) {
  Manifest manifest{.position = ToPosition(object.at("position")),
                    .retention = ToRetention(object.at("retention")),
                    .config = WithoutSecrets(object.at("config")),
                    .has_optimizer = object.at("has_optimizer"),
                    .weight_type = FloatType(object.at("weight_type").get<std::string>()).value_or(pb::F32),
                    .origin = object.at("origin"),
                    .write_seconds = object.at("write_seconds")};
  std::ignore = manifest.config.at("model");
  if (object.contains("phase")) manifest.phase = ToPhaseRecord(object.at("phase"), manifest.position);
  if (const auto order = object.find("first_order"); order != object.end())
    manifest.first_order = {.planned_samples = ToCount(order->at("planned_samples")),
                            .last_sample = order->at("last_sample")};
  if (object.contains("tokenizer")) manifest.tokenizer = object.at("tokenizer").get<TokenizerRecord>();
  for (const json& shard : object.at("shards"))
    manifest.shards.push_back(
        {.bytes = ToCount(shard.at("bytes")), .header_checksum = shard.at("header_checksum")});
  for (const json& parameter : object.at("parameters")) {
    const std::string name = parameter.at("name");
    manifest.shapes[name] = {.rows = ToCount(parameter.at("rows")), .cols = ToCount(parameter.at("cols"))};
    // The format's rule for a manifest that names no state.
    manifest.state[name] =
        parameter.value("state", manifest.has_optimizer ? StateNames{"mean", "variance"} : StateNames());
    std::vector<Manifest::Part>& parts = manifest.parts[name];
    for (const json& part : parameter.at("parts")) {
      parts.push_back(
          {.shard = static_cast<int>(ToCount(part.at(0), INT32_MAX)),
           .box = {ToCount(part.at(1)), ToCount(part.at(2)), ToCount(part.at(3)), ToCount(part.at(4))}});
    }
  }
  return manifest;
}

void CheckParts(const Manifest& manifest, const std::filesystem::path& path) {
  const auto is_side = [](int64_t length) { return length >= 0 && length <= INT32_MAX; };
  for (const auto& [name, whole] : manifest.shapes) {
    bool fits = manifest.parts.contains(name) && is_side(whole.rows) && is_side(whole.cols);
    int64_t left = fits ? whole.elements() : -1;
    for (size_t i = 0; fits && i < manifest.parts.at(name).size(); ++i) {
      const auto& [shard, box] = manifest.parts.at(name)[i];
      fits = shard >= 0 && shard < std::ssize(manifest.shards) && box.row >= 0 && box.col >= 0 &&
             box.rows > 0 && box.cols > 0 && box.rows <= whole.rows - box.row &&
             box.cols <= whole.cols - box.col && box.elements() <= left;
      if (fits) left -= box.elements();
    }
    if (!fits || left != 0) throw Damage(path, fmt::format("the parts of `{}` do not add up to it", name));
  }
}

// The reverse of StoredName.
void AddTensor(Manifest& manifest, int shard, const TensorEntry& tensor) {
  const std::string_view name = tensor.name;
  const size_t slash = name.find('/');
  const size_t at = name.rfind('@');
  const std::string_view role = name.substr(0, slash);
  const std::string parameter(name.substr(slash + 1, at - slash - 1));
  StateNames& state = manifest.state[parameter];
  if (role != kWeightsRole) {
    state.emplace(role);
    return;
  }
  Box box{.rows = tensor.shape.at(0), .cols = tensor.shape.at(1)};
  const char* comma = std::from_chars(name.data() + at + 1, name.end(), box.row).ptr;
  std::from_chars(comma + 1, name.end(), box.col);
  manifest.parts[parameter].push_back({.shard = shard, .box = box});
}

}  // namespace

std::string StoredName(std::string_view role, const std::string& parameter, const Box& box) {
  return fmt::format("{}/{}@{},{}", role, parameter, box.row, box.col);
}

std::string ShardName(int index) { return fmt::format("rank-{:05}.safetensors", index); }

Manifest ReadManifest(const std::filesystem::path& checkpoint) {
  const std::filesystem::path path = checkpoint / kManifestName;
  CheckSize(File(path, File::Mode::kRead).Size(), path);
  const std::string text = ReadWholeFile(path);
  if (NestsTooDeeply(text)) throw Damage(path, kNestsTooDeeply);
  if (!text.starts_with(FirstLine(std::string_view(text).substr(text.find('\n') + 1))))
    throw Damage(path, "it does not match its checksum");
  try {
    json object = json::parse(text);
    const int64_t version = ToCount(object.at("version"));
    if (version > kCheckpointVersion) {
      throw Error("{} has format version {}, and this release reads up to {}; use the release that wrote it",
                  checkpoint.string(), version, kCheckpointVersion);
    }
    if (version == 1) UpgradeVersion1(object);
    Manifest manifest = Decode(object);
    CheckParts(manifest, path);
    return manifest;
  } catch (const json::exception& error) {
    throw Damage(path, error.what());
  } catch (const Malformed& error) {
    throw Damage(path, error.what());
  }
}

void WriteManifest(Manifest manifest, int shards, const std::filesystem::path& checkpoint) {
  for (int shard = 0; shard < shards; ++shard) {
    const SafetensorsReader reader(checkpoint / ShardName(shard));
    manifest.shards.push_back({.bytes = reader.file_bytes(), .header_checksum = reader.header_checksum()});
    for (const auto& [name, tensor] : reader.tensors()) AddTensor(manifest, shard, tensor);
  }
  CheckParts(manifest, checkpoint / kManifestName);
  const std::string text = Encode(manifest);
  CheckSize(std::ssize(text), checkpoint / kManifestName);
  WriteDurably(checkpoint / kManifestName, text);
  SyncFolder(checkpoint);
}

}  // namespace mplan
