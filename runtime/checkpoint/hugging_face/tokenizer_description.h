// A tokenizer in any of its forms, as one tokenizer.json. mdata encodes by it, mckpt exports it and mrun
// compares it, so the three agree.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/checkpoint/hugging_face/json_file.h"

namespace mplan {

inline constexpr const char* kByteTokenizer = "bytes";

// Of several in a folder, the first counts.
inline constexpr std::array<std::string_view, 6> kVocabularyFiles = {
    "tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.model", "vocab.json", "merges.txt"};

struct DescribedTokenizer {
  std::string name;                             // `bytes`, or the path as it was given.
  std::filesystem::path file;                   // That holds the vocabulary.
  std::optional<std::filesystem::path> folder;  // Whose settings belong to it.
  nlohmann::json description;                   // With the tokens that the settings add.
  std::string flaw;  // Why the description would cut text in another way than the tokenizer, if it would.
  std::map<int64_t, std::string> tokens;  // Never empty.

  std::string sentencepiece_model;   // The file's content, if it is one.
  bool plain_sentencepiece = false;  // No tokens are added to that, so its own library can encode.
  nlohmann::json own_special_tokens = nlohmann::json::object();  // That model's, spelt as settings are.

  // tokenizer_config.json over special_tokens_map.json, and config.json.
  nlohmann::json settings = nlohmann::json::object();
  nlohmann::json config = nlohmann::json::object();

  int64_t vocab() const { return tokens.rbegin()->first + 1; }
};

bool HoldsTokenizer(const std::filesystem::path& folder);

using TextReader = std::string (*)(const std::filesystem::path&);

// Takes the value of --tokenizer.
DescribedTokenizer DescribeTokenizer(const std::string& name, TextReader read = ReadSideFile);

}  // namespace mplan
