// Which tokenizer made a dataset, or a model's training data.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace mplan {

struct TokenizerRecord {
  std::string name;         // For messages: "bytes", or the path that it was read from.
  std::string fingerprint;  // Equal for tokenizers whose ids stand for the same text, in whatever files.
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenizerRecord, name, fingerprint)

class IndexedDataset;

// What `mdata tokenize` left beside the pair. Nothing for one that another tool made.
std::optional<TokenizerRecord> ReadTokenizerRecord(const IndexedDataset& dataset);

}  // namespace mplan
