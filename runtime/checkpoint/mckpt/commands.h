#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/checkpoint/hugging_face/special_tokens.h"
#include "schema/plan.pb.h"

namespace mplan {

inline constexpr int64_t kDefaultShardBytes = 5'000'000'000;

struct ImportCommand {
  std::string input;
  std::string output;
  bool force = false;
};

struct ExportCommand {
  std::string input;
  std::string output;
  std::optional<pb::DType> dtype;
  std::optional<std::string> tokenizer;
  SpecialTokenFlags special_tokens;
  int64_t shard_bytes = kDefaultShardBytes;
  bool force = false;
};

struct AverageCommand {
  std::vector<std::string> inputs;
  std::string output;
  bool force = false;
};

struct VerifyCommand {
  std::string path;
};

struct ListCommand {
  std::string folder;
};

void Run(const ImportCommand& command);
void Run(const ExportCommand& command);
void Run(const AverageCommand& command);
void Run(const VerifyCommand& command);
void Run(const ListCommand& command);

}  // namespace mplan
