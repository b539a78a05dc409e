// The commands of mdata. Each prints its result on standard output.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/checkpoint/hugging_face/special_tokens.h"
#include "runtime/data/mdata/documents.h"
#include "runtime/data/mdata/part.h"
#include "runtime/data/split.h"

namespace mplan {

struct TokenizeCommand {
  std::vector<std::string> inputs;
  std::string output;
  std::string tokenizer = kByteTokenizer;
  SpecialTokenFlags special_tokens;
  std::optional<int> workers;
  DocumentOptions documents;
  PartFlags part;
  bool force = false;
};

struct MergeCommand {
  std::vector<std::string> parts;
  std::string output;
  bool force = false;
};

struct InspectCommand {
  std::string path;
  bool json = false;
  bool full = false;
};

struct SamplesCommand {
  std::string plan;
  Split split = Split::kTrain;
  int64_t skip = 0;
  int64_t count = 1;
};

struct PrepareCommand {
  std::string plan;
};

void Run(const TokenizeCommand& command);
void Run(const MergeCommand& command);
void Run(const InspectCommand& command);
void Run(const SamplesCommand& command);
void Run(const PrepareCommand& command);

}  // namespace mplan
