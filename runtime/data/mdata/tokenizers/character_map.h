#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mplan {

// SentencePiece's compiled rules for normalization, applied as Hugging Face's `Precompiled` applies them.
class CharacterMap {
 public:
  // Takes `precompiled_charsmap`, in Base64.
  explicit CharacterMap(std::string_view encoded);

  std::string Apply(std::string_view text) const;

 private:
  void AppendGrapheme(std::string_view grapheme, std::string& mapped) const;
  // The replacement of the shortest rule that the key starts with.
  std::optional<std::string_view> Find(std::string_view key) const;

  std::vector<uint32_t> trie_;  // A double array of the Darts-clone library.
  std::string replacements_;    // Each ends with a zero byte.
};

}  // namespace mplan
