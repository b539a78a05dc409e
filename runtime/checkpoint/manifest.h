#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/checkpoint/weight_source.h"
#include "schema/plan.pb.h"

namespace mplan {

// Raised whenever an older reader would misread a checkpoint.
inline constexpr int kCheckpointVersion = 1;
inline constexpr std::string_view kManifestName = "manifest.json";

// What is stored of each parameter: the master weights, and AdamW's two moments.
enum class Role : uint8_t { kWeights, kMean, kVariance };
inline constexpr std::array<Role, 3> kRoles = {Role::kWeights, Role::kMean, Role::kVariance};

// A box's name in its shard, such as "mean/head.weight@1024,0".
std::string StoredName(Role role, const std::string& parameter, const Box& box);
// "rank-00003.safetensors"
std::string ShardName(int index);

struct LossScaleState {
  double scale = 1;
  int32_t clean_streak = 0;
  int32_t overflow_credit = 0;
};

// How far a run has come. With the tensors, it is all that a resume needs: the learning rate, the
// sample order and the dropout masks are functions of it.
struct Position {
  int64_t step = 0;
  int64_t consumed_samples = 0;
  int64_t planned_samples = 0;  // In the plan's steps so far. It differs if earlier plans had other batches.
  int64_t validation_samples = 0;
  bool owes_validation = false;  // It was saved before this step's had ended.
  int64_t updates = 0;           // Steps that no overflow skipped, and their samples.
  int64_t trained_samples = 0;
  std::optional<LossScaleState> loss_scale;
  std::vector<float> fp8_levels;
  std::string last_sample;  // A checksum of its tokens, which shows whether the order is still the same.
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

  Position position;
  nlohmann::json config;            // Resolved. An imported model has only its [model] table.
  bool has_optimizer = false;       // Without, only Role::kWeights is stored.
  pb::DType weight_type = pb::F32;  // The narrowest that loses nothing. A shard may be wider.
  std::string origin;               // The absolute path that the first weights came from, if any.
  double write_seconds = 0;
  std::optional<TokenizerRecord> tokenizer;
  Shapes shapes;
  std::vector<Shard> shards;
  std::map<std::string, std::vector<Part>> parts;  // By parameter. They cover it once.
};

// Throws Damage, or an Error if it is whole but from a later release.
Manifest ReadManifest(const std::filesystem::path& checkpoint);

// Ends the writing of a checkpoint whose `shards` files are on the disk: it lists them and their parts
// in the manifest, checks that those cover the shapes, and stores it durably.
void WriteManifest(Manifest manifest, int shards, const std::filesystem::path& checkpoint);

}  // namespace mplan
