#pragma once

#include <cstdint>
#include <filesystem>

namespace mplan::importer {

// The vocabulary of a SentencePiece model, a vocab.json or a tokenizer.json. 0 if the file is none of them.
int64_t CountTokens(const std::filesystem::path& file);

}  // namespace mplan::importer
