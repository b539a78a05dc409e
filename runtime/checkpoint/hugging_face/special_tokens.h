// The tokens that start and end a document. `mdata tokenize` writes them and `mckpt export` names them.
// Errors do not name the tokenizer, and may be the JSON library's.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/checkpoint/hugging_face/tokenizer_description.h"

namespace mplan {

// The values of --eod, and of --bos or --no-bos.
struct SpecialTokenFlags {
  std::optional<std::string> end_of_document;
  std::optional<bool> start_token;
};

std::optional<int32_t> FindToken(const DescribedTokenizer& tokenizer, const std::string& text);

int32_t EndOfDocument(const DescribedTokenizer& tokenizer, const std::optional<std::string>& flag);

// What the description's post-processor puts before a text.
std::vector<int32_t> StartTokens(const DescribedTokenizer& tokenizer);

// The start token that the files name, whether or not it is added.
std::optional<int32_t> NamedStartToken(const DescribedTokenizer& tokenizer);

// Replaces the post-processor, unless it does what is wanted.
void SetStartToken(DescribedTokenizer& tokenizer, bool wanted);

}  // namespace mplan
