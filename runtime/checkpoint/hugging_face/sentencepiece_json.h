#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace mplan {

struct SentencePieceDescription {
  nlohmann::json description;     // A tokenizer.json.
  nlohmann::json special_tokens;  // As in a tokenizer_config.json.
  std::string flaw;               // Why the description would cut text in another way, if it would.
};

// Takes the content of a model file. transformers can convert one itself, but then assumes Llama's or T5's
// rules for spaces, whatever the model's are. With a `llama_scheme`, which is a Metaspace's `prepend_scheme`,
// a BPE model gets Llama's too.
SentencePieceDescription DescribeSentencePiece(const std::string& model,
                                               const std::optional<std::string>& llama_scheme);

}  // namespace mplan
