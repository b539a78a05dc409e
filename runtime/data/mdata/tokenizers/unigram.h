// The unigram model: a word is cut into the pieces whose scores have the highest sum.
#pragma once

#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/data/mdata/tokenizers/tokenizer.h"

namespace mplan {

class UnigramModel {
 public:
  // A run of characters that no piece holds becomes `byte_tokens`, or `unknown` if one of those is missing.
  UnigramModel(int32_t unknown, const ByteTokens& byte_tokens)
      : unknown_(unknown), byte_tokens_(byte_tokens) {}

  void Add(std::string_view text, int32_t id, double score);

 private:
  friend class UnigramEncoder;
  struct Piece {
    int32_t id = kNoToken;
    double score = 0;
  };

  static uint64_t Edge(size_t node, char byte) { return node << 8 | static_cast<unsigned char>(byte); }

  int32_t Find(std::string_view text) const;

  int32_t unknown_;
  ByteTokens byte_tokens_;
  double lowest_score_ = 0;
  // A trie, whose root is node 0.
  std::vector<Piece> nodes_ = std::vector<Piece>(1);
  std::unordered_map<uint64_t, size_t> children_;
};

// One thread's encoder.
class UnigramEncoder {
 public:
  explicit UnigramEncoder(const UnigramModel& model) : model_(model) {}

  // Appends the ids of a word that is not empty.
  void Encode(std::string_view word, std::vector<int32_t>& ids);

 private:
  // The best way found to cut the word up to some byte.
  struct Path {
    double score = 0;
    int32_t id = kNoToken;  // Of its last piece.
    uint32_t length = 0;
  };

  void FindPaths(std::string_view word);
  void AppendUnknownBackwards(std::string_view run, std::vector<int32_t>& ids) const;

  const UnigramModel& model_;
  std::vector<Path> paths_;
};

}  // namespace mplan
