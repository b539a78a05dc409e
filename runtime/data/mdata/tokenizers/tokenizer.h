#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace mplan {

inline constexpr int32_t kNoToken = -1;

// Each byte's id, or kNoToken.
using ByteTokens = std::array<int32_t, 256>;

inline bool CoversAll(const ByteTokens& tokens, std::string_view bytes) {
  return std::ranges::none_of(bytes, [&](unsigned char byte) { return tokens[byte] == kNoToken; });
}

// Turns text into ids, on one thread.
class Encoder {
 public:
  virtual ~Encoder() = default;
  // Appends the text's ids, with no token before or after them.
  virtual void Encode(std::string_view text, std::vector<int32_t>& ids) = 0;
};

// Safe to use from any thread. It must outlive its encoders.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;
  // Whether any bytes may be encoded, cut anywhere. Otherwise a text is a whole document in valid UTF-8.
  virtual bool bytewise() const { return false; }
  virtual std::unique_ptr<Encoder> MakeEncoder() const = 0;
};

// Ids 0 to 255 are the text's bytes.
std::unique_ptr<Tokenizer> MakeByteTokenizer();

// Takes the content of a model file.
std::unique_ptr<Tokenizer> MakeSentencePieceTokenizer(std::string_view model);

}  // namespace mplan
