// Byte-pair encoding of single words.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/data/mdata/tokenizers/tokenizer.h"

namespace mplan {

struct Merge {
  int32_t left = kNoToken;
  int32_t right = kNoToken;
  int32_t merged = kNoToken;
  int32_t rank = 0;  // The lowest applies first.
};

// A flat hash table, since these look-ups are most of the work on a new word.
class MergeTable {
 public:
  MergeTable() = default;
  // Of two merges of one pair, the later counts.
  explicit MergeTable(const std::vector<Merge>& merges);

  const Merge* Find(int32_t left, int32_t right) const;

 private:
  size_t SlotOf(int32_t left, int32_t right) const;

  std::vector<Merge> slots_ = std::vector<Merge>(1);  // One is always free.
};

struct BpeModel {
  // A word starts as its bytes, or as its characters with bytes for those that have no token. What is left
  // becomes `unknown`, or is dropped if there is none.
  bool by_character = false;
  std::unordered_map<int32_t, int32_t> character_tokens;  // By code point.
  ByteTokens byte_tokens{};
  int32_t unknown = kNoToken;
  bool fuse_unknown = false;
  MergeTable merges;
  // Words that are one token whatever the merges say.
  std::unordered_map<std::string, int32_t> whole_words;
};

// One thread's encoder.
class BpeEncoder {
 public:
  explicit BpeEncoder(const BpeModel& model) : model_(model) {}

  // Appends the ids of a word that is not empty.
  void Encode(std::string_view word, std::vector<int32_t>& ids);

 private:
  struct Symbol {
    int32_t id;  // kNoToken once it has joined the one before.
    int32_t previous;
    int32_t next;
  };

  void SplitIntoSymbols(std::string_view word);
  const Merge* MergeAt(int32_t position) const;
  void Propose(int32_t position);
  void ApplyMerges();

  const BpeModel& model_;
  std::vector<Symbol> symbols_;
  std::vector<uint64_t> proposals_;  // A heap of ranks (high half) and positions, so no word is quadratic.
};

}  // namespace mplan
