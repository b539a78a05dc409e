#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/checkpoint/hugging_face/special_tokens.h"
#include "runtime/data/mdata/tokenizers/tokenizer.h"
#include "runtime/data/tokenizer_record.h"

namespace mplan {

struct OpenedTokenizer {
  std::unique_ptr<Tokenizer> tokenizer;
  int64_t vocab = 0;  // One more than the highest id.
  std::vector<int32_t> start_tokens;
  int32_t end_of_document = 0;
  TokenizerRecord record;
  // Unlike the record's fingerprint, it covers the added tokens and the rules for cutting text.
  uint64_t checksum = 0;
};

// Takes the value of --tokenizer.
OpenedTokenizer OpenTokenizer(const std::string& name, const SpecialTokenFlags& flags);

}  // namespace mplan
