// Hugging Face's pipeline: added tokens, normalization, cuts into words, and a model for each word.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/data/mdata/tokenizers/added_tokens.h"
#include "runtime/data/mdata/tokenizers/bpe.h"
#include "runtime/data/mdata/tokenizers/normalizer.h"
#include "runtime/data/mdata/tokenizers/regex.h"
#include "runtime/data/mdata/tokenizers/tokenizer.h"
#include "runtime/data/mdata/tokenizers/unigram.h"

namespace mplan {

// Which pieces get a space before them, if they have none.
enum class PrefixSpace : uint8_t { kNever, kFirst, kAlways };

// Cuts each piece of text from the step before into smaller ones.
struct PreTokenizer {
  std::string space = " ";  // What each space becomes.
  PrefixSpace prefix = PrefixSpace::kNever;
  std::optional<Regex> regex;
  bool keep_matches = true;
  bool keep_gaps = true;
  bool join_matches = false;  // Each stays with the gap before it.
};

// The members are in the order in which they apply.
struct Pipeline {
  AddedTokens raw_tokens;
  std::vector<Normalizer> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  std::variant<BpeModel, UnigramModel> model;
};

std::unique_ptr<Tokenizer> MakePipelineTokenizer(Pipeline pipeline);

}  // namespace mplan
