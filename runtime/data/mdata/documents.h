#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/data/mdata/byte_range.h"

namespace mplan {

enum class InputFormat : uint8_t { kAuto, kText, kJsonl };

enum class InputKind : uint8_t { kText, kJsonl, kTable };

// What makes one document of plain text.
enum class DocumentUnit : uint8_t { kParagraph, kLine, kFile };

struct DocumentOptions {
  InputFormat format = InputFormat::kAuto;
  DocumentUnit unit = DocumentUnit::kParagraph;
  std::string json_key = "text";  // Or a table's column.
  // Plain text need not be UTF-8, and a long document may come in several parts.
  bool bytewise = false;
};

// What ends with a stretch of text. A document is one sequence, unless its record lists its sentences.
enum class TextEnd : uint8_t { kNothing, kSequence, kDocument };

inline constexpr int64_t kBatchBytes = 128 << 10;

// Consecutive documents of one file. JSONL stays unparsed, so that many threads can share that work.
struct DocumentBatch {
  struct Entry {
    size_t end;    // In `bytes`.
    int64_t line;  // Or row.
    TextEnd ends;
  };
  std::string file;
  InputKind kind = InputKind::kText;
  std::string bytes;
  std::vector<Entry> entries;
  int64_t file_bytes = 0;  // How much of the file, as it is stored, was read for this batch.
};

// Throws if the start of the file shows that ReadBatches would refuse it.
InputKind CheckFormat(const std::string& path, const DocumentOptions& options);

// Streams a file. Errors name the line, and come after the batches before that line. Ranges that
// divide kWholeFile between them divide its documents, in order.
void ReadBatches(const std::string& path, const DocumentOptions& options,
                 const std::function<void(DocumentBatch)>& consume, Range range = kWholeFile);

using DocumentConsumer = std::function<void(std::string_view text, TextEnd end)>;

// The text may be empty. Errors name the line.
void ForEachDocument(const DocumentBatch& batch, const DocumentOptions& options,
                     const DocumentConsumer& consume);

}  // namespace mplan
