#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace mplan {

enum class InputFormat : uint8_t { kAuto, kText, kJsonl };

// What makes one document of plain text.
enum class DocumentUnit : uint8_t { kParagraph, kLine, kFile };

struct DocumentOptions {
  InputFormat format = InputFormat::kAuto;
  DocumentUnit unit = DocumentUnit::kParagraph;
  std::string json_key = "text";
  // Plain text need not be UTF-8, and a long document may come in several parts.
  bool bytewise = false;
};

// Consecutive documents of one file. JSONL stays unparsed, so that many threads can share that work.
struct DocumentBatch {
  struct Entry {
    size_t end;  // In `bytes`.
    int64_t line;
    bool ends_document;
  };
  std::string file;
  bool jsonl = false;
  std::string bytes;
  std::vector<Entry> entries;
  int64_t file_bytes = 0;  // How much of the file, as it is stored, was read for this batch.
};

// Throws if the start of the file shows that ReadBatches would refuse it.
void CheckFormat(const std::string& path, const DocumentOptions& options);

// Streams a file. Errors name the line, and come after the batches before that line.
void ReadBatches(const std::string& path, const DocumentOptions& options,
                 const std::function<void(DocumentBatch)>& consume);

// What ends with a stretch of text. A document is one sequence, unless JSONL lists its sentences.
enum class TextEnd : uint8_t { kNothing, kSequence, kDocument };

using DocumentConsumer = std::function<void(std::string_view text, TextEnd end)>;

// The text may be empty. Errors name the line.
void ForEachDocument(const DocumentBatch& batch, const DocumentOptions& options,
                     const DocumentConsumer& consume);

}  // namespace mplan
