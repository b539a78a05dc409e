#pragma once

#include <cstdint>
#include <cstring>
#include <mutex>
#include <span>
#include <string>

#include "runtime/data/index_format.h"
#include "runtime/data/mapped_file.h"
#include "runtime/data/range.h"

namespace mplan {

// A memory-mapped .bin/.idx pair. A position counts tokens from the start of the .bin.
class IndexedDataset {
 public:
  // Checking a whole index means reading it, which takes minutes for a large corpus.
  enum class Check : uint8_t { kWholeIndex, kSizes };

  // Takes the pair's common prefix or either file's path. Throws unless the two are whole and agree.
  explicit IndexedDataset(const std::string& path, Check check = Check::kWholeIndex);
  // What Check::kSizes leaves out.
  void CheckLayout() const;
  // Throws, naming the file, if either has changed since it was opened.
  void RequireUnchanged() const;

  const std::string& prefix() const { return prefix_; }
  TokenType token_type() const { return header_.token_type; }
  int64_t sequences() const { return static_cast<int64_t>(header_.sequences); }
  int64_t documents() const { return static_cast<int64_t>(header_.document_bounds) - 1; }
  int64_t tokens() const { return static_cast<int64_t>(bin_.bytes().size()) / token_bytes_; }

  int64_t Length(int64_t sequence) const { return Load<int32_t>(lengths_, sequence); }
  // The position of a sequence's first token, or the number of tokens for one past the last.
  int64_t Start(int64_t sequence) const;
  // A document is one sequence, unless it was split into sentences.
  int64_t DocumentOf(int64_t sequence) const;
  int64_t TokensIn(Range sequences) const { return Start(sequences.end) - Start(sequences.begin); }

  // Throws, naming the file and the place, on an id outside [0, vocab).
  void Read(int64_t position, std::span<int32_t> tokens, int64_t vocab) const;
  void ReadUnchecked(int64_t position, std::span<int64_t> tokens) const;

  // Of the sizes and of runs spread evenly through both files, which cover a small pair whole. Checkpoints
  // store it, so it must never change.
  const std::string& fingerprint() const { return fingerprint_; }
  // Checks the tokens of those runs, as Read does.
  void CheckVocabulary(int64_t vocab) const;

 private:
  // The index's arrays are not aligned.
  template <typename T>
  static T Load(const char* array, int64_t index) {
    T value;
    std::memcpy(&value, array + index * sizeof(T), sizeof(T));
    return value;
  }

  void CheckSizes() const;
  void CheckSequences() const;
  void CheckPlace(int64_t position, size_t count) const;
  std::string Fingerprint() const;
  [[noreturn]] void RefuseToken(int64_t position, int64_t vocab) const;

  std::string prefix_;
  MappedFile idx_;
  MappedFile bin_;
  IndexHeader header_;
  int64_t token_bytes_;
  const char* lengths_;
  const char* offsets_;
  std::string fingerprint_;
  mutable std::mutex mutex_;
  mutable bool is_checked_ = false;
};

}  // namespace mplan
