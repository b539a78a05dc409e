// The tokenizer's part of a Hugging Face folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "runtime/checkpoint/hugging_face/special_tokens.h"
#include "runtime/data/tokenizer_record.h"

namespace mplan {

using FileContents = std::map<std::string, std::string>;  // By name.

// With the chat template and the settings for generation.
FileContents ReadTokenizerFolder(const std::filesystem::path& folder);
void WriteFiles(const FileContents& files, const std::filesystem::path& folder);

// A config.json's ids of the first, last and padding token, and null for those that it lacks.
nlohmann::json SpecialIds(const nlohmann::json& config, int64_t model_vocab);

struct ExportedTokenizer {
  FileContents files;
  int64_t vocab = 0;
  nlohmann::json special_ids;  // For the new config.json.
  nlohmann::json config;       // The config.json that it came with, or an empty object.
};

// Takes the value of --tokenizer. Refuses another than the `trained` one, and adds a start token as that did.
ExportedTokenizer ExportTokenizer(const std::string& name, const SpecialTokenFlags& flags,
                                  const std::optional<TokenizerRecord>& trained, int64_t model_vocab);

}  // namespace mplan
