#include "runtime/checkpoint/manifest.h"

#include <charconv>
#include <limits>

#include "runtime/checkpoint/safetensors.h"
#include "schema/json_integer.h"
#include "schema/json_nesting.h"
#include "schema/units.h"

namespace mplan {
namespace {

using nlohmann::json;

constexpr std::array<std::string_view, kRoles.size()> kRoleNames = {"weights", "mean", "variance"};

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

json ToJson(const Position& position) {
  json object = {{"step", position.step},
                 {"consumed_samples", position.consumed_samples},
                 {"planned_samples", position.planned_samples},
                 {"validation_samples", position.validation_samples},
                 {"owes_validation", position.owes_validation},
                 {"updates", position.updates},
                 {"trained_samples", position.trained_samples},
                 {"last_sample", position.last_sample}};
  if (!position.fp8_levels.empty()) object["fp8_levels"] = position.fp8_levels;
  if (const auto& scale = position.loss_scale) {
    object["loss_scale"] = {{"scale", scale->scale},
                            {"clean_streak", scale->clean_streak},
                            {"overflow_credit", scale->overflow_credit}};
  }
  return object;
}

// Its message is the middle of a Damage's.
struct Malformed : Error {
  using Error::Error;
};

// At most 2^60, so that sums of counts cannot overflow.
template <typename Count = int64_t, typename Key>
Count CountAt(const json& parent, const Key& key) {
  constexpr int64_t kMost = std::min<int64_t>(std::numeric_limits<Count>::max(), int64_t{1} << 60);
  const json& value = parent.at(key);
  if (!IsCount(value, kMost)) throw Malformed("{} is no count", value.is_number() ? value.dump() : "a value");
  return value.get<Count>();
}

// Overflows in a row take it below zero.
int32_t ToCredit(const json& value) {
  if (value.is_number_integer() && value > INT32_MIN && value <= INT32_MAX) return value;
  throw Malformed("its `overflow_credit` is out of range");
}

Position ToPosition(const json& object) {
  Position position{.step = CountAt(object, "step"),
                    .consumed_samples = CountAt(object, "consumed_samples"),
                    .planned_samples = CountAt(object, "planned_samples"),
                    .validation_samples = CountAt(object, "validation_samples"),
                    .owes_validation = object.at("owes_validation"),
                    .updates = CountAt(object, "updates"),
                    .trained_samples = CountAt(object, "trained_samples"),
                    .fp8_levels = object.value("fp8_levels", std::vector<float>{}),
                    .last_sample = object.at("last_sample")};
  if (const auto scale = object.find("loss_scale"); scale != object.end()) {
    position.loss_scale = {.scale = scale->at("scale"),
                           .clean_streak = CountAt<int32_t>(*scale, "clean_streak"),
                           .overflow_credit = ToCredit(scale->at("overflow_credit"))};
  }
  return position;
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
    parameters.push_back(
        dump({{"name", name}, {"rows", whole.rows}, {"cols", whole.cols}, {"parts", parts}}));
  }
  std::string rest;
  for (const auto& [key, value] : std::initializer_list<std::pair<std::string_view, json>>{
           {"version", kCheckpointVersion},
           {"position", ToJson(manifest.position)},
           {"config", manifest.config},
           {"has_optimizer", manifest.has_optimizer},
           {"weight_type", FloatTypeName(manifest.weight_type)},
           {"origin", manifest.origin},
           {"write_seconds", manifest.write_seconds}}) {
    rest += fmt::format("\"{}\": {},\n", key, dump(value));
  }
  if (manifest.tokenizer) rest += fmt::format("\"tokenizer\": {},\n", dump(*manifest.tokenizer));
  rest += fmt::format("\"shards\": [\n{}],\n\"parameters\": [\n{}]}}\n", fmt::join(shards, ",\n"),
                      fmt::join(parameters, ",\n"));
  return FirstLine(rest) + rest;
}

Manifest Decode(const json& object) {
  Manifest manifest{.position = ToPosition(object.at("position")),
                    .config = object.at("config"),
                    .has_optimizer = object.at("has_optimizer"),
                    .weight_type = FloatType(object.at("weight_type").get<std::string>()).value_or(pb::F32),
                    .origin = object.at("origin"),
                    .write_seconds = object.at("write_seconds")};
  std::ignore = manifest.config.at("model");
  if (object.contains("tokenizer")) manifest.tokenizer = object.at("tokenizer").get<TokenizerRecord>();
  for (const json& shard : object.at("shards"))
    manifest.shards.push_back(
        {.bytes = CountAt(shard, "bytes"), .header_checksum = shard.at("header_checksum")});
  for (const json& parameter : object.at("parameters")) {
    const std::string name = parameter.at("name");
    manifest.shapes[name] = {.rows = CountAt(parameter, "rows"), .cols = CountAt(parameter, "cols")};
    std::vector<Manifest::Part>& parts = manifest.parts[name];
    for (const json& part : parameter.at("parts")) {
      parts.push_back({.shard = CountAt<int>(part, 0),
                       .box = {CountAt(part, 1), CountAt(part, 2), CountAt(part, 3), CountAt(part, 4)}});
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

// The reverse of StoredName, for the weights.
void AddPart(Manifest& manifest, int shard, const TensorEntry& tensor) {
  const std::string_view name = tensor.name;
  const size_t slash = name.find('/');
  const size_t at = name.rfind('@');
  if (name.substr(0, slash) != kRoleNames[0]) return;
  Box box{.rows = tensor.shape.at(0), .cols = tensor.shape.at(1)};
  const char* comma = std::from_chars(name.data() + at + 1, name.end(), box.row).ptr;
  std::from_chars(comma + 1, name.end(), box.col);
  manifest.parts[std::string(name.substr(slash + 1, at - slash - 1))].push_back({.shard = shard, .box = box});
}

}  // namespace

std::string StoredName(Role role, const std::string& parameter, const Box& box) {
  return fmt::format("{}/{}@{},{}", kRoleNames.at(static_cast<size_t>(role)), parameter, box.row, box.col);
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
    const json object = json::parse(text);
    if (const int64_t version = CountAt(object, "version"); version > kCheckpointVersion) {
      throw Error("{} has format version {}, and this release reads up to {}; use the release that wrote it",
                  checkpoint.string(), version, kCheckpointVersion);
    }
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
    for (const auto& [name, tensor] : reader.tensors()) AddPart(manifest, shard, tensor);
  }
  CheckParts(manifest, checkpoint / kManifestName);
  const std::string text = Encode(manifest);
  CheckSize(std::ssize(text), checkpoint / kManifestName);
  WriteDurably(checkpoint / kManifestName, text);
  SyncFolder(checkpoint);
}

}  // namespace mplan
