#include "runtime/data/mdata/tokenizers/tokenizer.h"

namespace mplan {
namespace {

class ByteEncoder final : public Encoder {
 public:
  void Encode(std::string_view text, std::vector<int32_t>& ids) override {
    const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
    ids.insert(ids.end(), bytes, bytes + text.size());
  }
};

class ByteTokenizer final : public Tokenizer {
 public:
  bool bytewise() const override { return true; }
  std::unique_ptr<Encoder> MakeEncoder() const override { return std::make_unique<ByteEncoder>(); }
};

}  // namespace

std::unique_ptr<Tokenizer> MakeByteTokenizer() { return std::make_unique<ByteTokenizer>(); }

}  // namespace mplan
