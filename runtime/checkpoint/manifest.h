#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/checkpoint/position.h"
#include "runtime/checkpoint/weight_source.h"
#include "schema/plan.pb.h"

namespace mplan {

// Raised whenever an older reader would misread a checkpoint.
inline constexpr int kCheckpointVersion = 2;
inline constexpr std::string_view kManifestName = "manifest.json";

// What is stored of a parameter has roles: this one for the master weights, and the name of each of its
// optimizer's states.
inline constexpr std::string_view kWeightsRole = "weights";
using StateNames = std::set<std::string>;

// A box's name in its shard, such as "weights/head.weight@1024,0".
std::string StoredName(std::string_view role, const std::string& parameter, const Box& box);
// "rank-00003.safetensors"
std::string ShardName(int index);

// What pruning goes by.
struct Retention {
  bool timed = false;      // Only `checkpoint.minutes` called for it.
  bool permanent = false;  // It is a phase's last, or one of `checkpoint.keep_every`.
  double loss = 0;         // Of its step. 0: unknown.
  double lowest_loss = 0;  // Of all saves in its leg so far.
};

struct Manifest {
  struct Shard {
    int64_t bytes = 0;
    std::string header_checksum;
  };
  struct Part {
    int shard = 0;
    Box box;
  };

  // What format 1 has in place of the position's history.
  struct FirstOrder {
    int64_t planned_samples = 0;  // In its plan's steps so far.
    std::string last_sample;      // A checksum of its tokens.
  };

  Position position;
  PhaseRecord phase;
  std::optional<FirstOrder> first_order;
  Retention retention;
  nlohmann::json config;            // Resolved. An imported model has only its [model] table.
  bool has_optimizer = false;       // Without, only the weights are stored.
  pb::DType weight_type = pb::F32;  // The narrowest that loses nothing. A shard may be wider.
  std::string origin;               // The absolute path that the first weights came from, if any.
  double write_seconds = 0;
  std::optional<TokenizerRecord> tokenizer;
  Shapes shapes;
  std::vector<Shard> shards;
  std::map<std::string, std::vector<Part>> parts;  // By parameter. They cover it once.
  std::map<std::string, StateNames> state;         // By parameter. Each is stored in the same parts.
};

// Throws Damage, or an Error if it is whole but from a later release.
Manifest ReadManifest(const std::filesystem::path& checkpoint);

// Ends the writing of a checkpoint whose `shards` files are on the disk: it lists them, their parts and the
// states in the manifest, checks that the parts cover the shapes, and stores it durably.
void WriteManifest(Manifest manifest, int shards, const std::filesystem::path& checkpoint);

}  // namespace mplan
