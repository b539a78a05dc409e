// Which tokenizer made a dataset, or a model's training data.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>

namespace mplan {

struct TokenizerRecord {
  std::string name;         // For messages: "bytes", or the path that it was read from.
  std::string fingerprint;  // Equal for tokenizers whose ids stand for the same text, in whatever files.
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenizerRecord, name, fingerprint)

class IndexedDataset;

// What `mdata tokenize` left beside the pair. Nothing for one that another tool made or replaced.
std::optional<TokenizerRecord> ReadTokenizerRecord(const IndexedDataset& dataset);

std::string TokenizerRecordPath(const std::string& prefix);

using TokenReader = std::function<void(int64_t position, std::span<int64_t> tokens)>;

// Ties a record to its pair, by the counts and a sample of the tokens. A copy of the pair has the same.
std::string PairStamp(int64_t sequences, int64_t tokens, const TokenReader& read);

std::string EncodeTokenizerRecord(const TokenizerRecord& record, const std::string& stamp);

}  // namespace mplan
