#include <sentencepiece_processor.h>

#include <stdexcept>

#include "runtime/data/mdata/tokenizers/tokenizer.h"
#include "support/error.h"

namespace mplan {
namespace {

class SentencePieceEncoder final : public Encoder {
 public:
  explicit SentencePieceEncoder(const sentencepiece::SentencePieceProcessor& model) : model_(model) {}

  void Encode(std::string_view text, std::vector<int32_t>& ids) override {
    std::vector<int> pieces;
    if (const auto status = model_.Encode(text, &pieces); !status.ok()) {
      throw Error("SentencePiece failed: {}", status.ToString());
    }
    ids.insert(ids.end(), pieces.begin(), pieces.end());
  }

 private:
  const sentencepiece::SentencePieceProcessor& model_;
};

class SentencePieceTokenizer final : public Tokenizer {
 public:
  explicit SentencePieceTokenizer(std::string_view model) {
    try {
      if (const auto status = model_.LoadFromSerializedProto(model); !status.ok())
        throw std::runtime_error(status.ToString());
    } catch (const std::exception& error) {
      // Most faults come as a status, but the library's trie throws.
      throw Error("SentencePiece cannot load it: {}", error.what());
    }
  }

  std::unique_ptr<Encoder> MakeEncoder() const override {
    return std::make_unique<SentencePieceEncoder>(model_);
  }

 private:
  sentencepiece::SentencePieceProcessor model_;
};

}  // namespace

std::unique_ptr<Tokenizer> MakeSentencePieceTokenizer(std::string_view model) {
  return std::make_unique<SentencePieceTokenizer>(model);
}

}  // namespace mplan
