#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/data/index_format.h"
#include "runtime/data/partial_file.h"
#include "runtime/data/tokenizer_record.h"

namespace mplan {

// Writes a .bin/.idx pair and its tokenizer's record in constant memory. Nothing appears under those names
// before Publish.
class DatasetWriter {
 public:
  DatasetWriter(const std::string& prefix, TokenType type);

  // The files that Publish may replace.
  static std::vector<std::string> Paths(const std::string& prefix);
  // The files that a writer keeps while it works, and removes when it is destroyed.
  static std::vector<std::string> PartialPaths(const std::string& prefix);

  // Extends the current sequence. The ids must fit the token type.
  void Append(std::span<const int32_t> tokens);
  void EndSequence();
  // Makes a document of the sequences that have ended since the last one.
  void EndDocument();

  // Says which tokenizer made the ids, once all are there, and which part of a corpus they are, if any.
  void Record(const TokenizerRecord& tokenizer, const nlohmann::json& part = nullptr);
  // Completes both files on the disk, which may take long.
  void Finish();
  // Gives the finished files their names, in place of any earlier pair.
  void Publish();

  int64_t documents() const { return static_cast<int64_t>(header_.document_bounds) - 1; }
  int64_t tokens() const { return tokens_; }

 private:
  void AppendOffsets();
  void AppendDocumentBounds();
  std::string Stamp();

  PartialFile bin_;
  PartialFile idx_;     // Until Finish, it ends with the lengths.
  PartialFile bounds_;  // The index's last array, whose place is not known before that.
  std::string prefix_;
  std::optional<PartialFile> record_;
  IndexHeader header_;
  int64_t tokens_ = 0;
  int64_t sequence_length_ = 0;
};

}  // namespace mplan
