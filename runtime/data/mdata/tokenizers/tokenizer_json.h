#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>

#include "runtime/data/mdata/tokenizers/tokenizer.h"

namespace mplan {

// Takes the content of a tokenizer.json, and refuses whatever would give other ids than Hugging Face's.
// Errors do not name the file, and may be the JSON library's.
std::unique_ptr<Tokenizer> ReadTokenizerJson(const nlohmann::json& description);

}  // namespace mplan
