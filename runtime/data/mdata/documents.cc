#include "runtime/data/mdata/documents.h"

#include <memory>
#include <vector>

#include "runtime/data/mdata/batcher.h"
#include "runtime/data/mdata/input_format.h"
#include "runtime/data/mdata/json_record.h"
#include "runtime/data/mdata/line_reader.h"
#include "runtime/data/mdata/tables/table.h"
#include "runtime/data/mdata/tokenizers/unicode.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

// Beyond this, plain text surely has other documents than the options say, and would exhaust the memory.
constexpr int64_t kLongestWholeDocument = 64 * kMiB;

InputKind KindOfText(const std::string& path, LineReader& reader, const DocumentOptions& options) {
  const std::string_view start = reader.Peek();
  const bool jsonl = options.format == InputFormat::kAuto ? IsJsonl(path, reader.source().name(), start)
                                                          : options.format == InputFormat::kJsonl;
  return jsonl ? InputKind::kJsonl : InputKind::kText;
}

void Add(std::string_view text, TextEnd end, const LineReader& reader, Batcher& batcher) {
  batcher.Add(text, reader.number(), end, reader.source().position());
}

void ReadJsonl(LineReader& reader, Batcher& batcher) {
  do {
    if (!reader.blank()) Add(reader.line(), TextEnd::kDocument, reader, batcher);
  } while (!batcher.IsDone() && reader.Next());
}

void ReportOtherEncoding(const LineReader& reader, const DocumentOptions& options) {
  if (!options.bytewise) throw Error("{}: the text is not UTF-8; `iconv` converts it", reader.Place());
  fmt::print(stderr,
             "warning: {}: the text is not UTF-8, and its bytes are kept as they are; `iconv` converts it\n",
             reader.Place());
}

// A document runs from its first line of text to its last, without that line's ending.
void ReadPlainText(LineReader& reader, const DocumentOptions& options, Batcher& batcher) {
  std::string part;  // Not empty while a document is open.
  std::string gap;   // The blank lines since its last line of text.
  bool warned = false;
  const auto end_document = [&] {
    if (!part.empty()) Add(part, TextEnd::kDocument, reader, batcher);
    part.clear();
  };
  do {
    if (reader.blank()) {
      if (options.unit == DocumentUnit::kFile) {
        gap += "\n" + reader.line();
      } else {
        end_document();
      }
      continue;
    }
    if (!warned && !IsUtf8(reader.line())) {
      ReportOtherEncoding(reader, options);
      warned = true;
    }
    if (!part.empty()) part += gap + "\n";
    gap.clear();
    if (options.bytewise && std::ssize(part) >= kBatchBytes) {
      Add(part, TextEnd::kNothing, reader, batcher);
      part.clear();
    }
    if (std::ssize(part) > kLongestWholeDocument) {
      throw Error(
          "{}: one document has grown beyond {}; use `--documents line`, or end paragraphs with blank lines",
          reader.Place(), FormatBytes(kLongestWholeDocument));
    }
    part += reader.line();
    if (options.unit == DocumentUnit::kLine) end_document();
  } while (!batcher.IsDone() && reader.Next());
  end_document();
}

void ReadTable(const std::string& path, Table& table, const DocumentOptions& options, Batcher& batcher) {
  const int64_t nulls = table.Read(batcher);
  if (nulls == 0) return;
  fmt::print(stderr, "warning: {}: `{}` is null in {} row{}, which gave no document\n", path,
             options.json_key, FormatCount(nulls), nulls == 1 ? "" : "s");
}

// What was read before an error is passed on, since it may hold an earlier one.
void Fill(Batcher batcher, const std::function<void(Batcher&)>& read) {
  try {
    read(batcher);
  } catch (const Error&) {
    batcher.Flush();
    throw;
  }
  batcher.Flush();
}

}  // namespace

InputKind CheckFormat(const std::string& path, const DocumentOptions& options) {
  if (OpenTable(path, options.json_key)) return InputKind::kTable;
  LineReader reader(path);
  return KindOfText(path, reader, options);
}

void ReadBatches(const std::string& path, const DocumentOptions& options,
                 const std::function<void(DocumentBatch)>& consume, Range range) {
  if (const std::unique_ptr<Table> table = OpenTable(path, options.json_key)) {
    return Fill({path, InputKind::kTable, range, consume},
                [&](Batcher& batcher) { ReadTable(path, *table, options, batcher); });
  }
  LineReader reader(path);
  const InputKind kind = KindOfText(path, reader, options);
  do {
    if (!reader.Next()) return;
  } while (reader.blank());
  Fill({reader.source().name(), kind, range, consume}, [&](Batcher& batcher) {
    if (kind == InputKind::kJsonl) {
      ReadJsonl(reader, batcher);
    } else {
      ReadPlainText(reader, options, batcher);
    }
  });
}

void ForEachDocument(const DocumentBatch& batch, const DocumentOptions& options,
                     const DocumentConsumer& consume) {
  size_t start = 0;
  for (const DocumentBatch::Entry& entry : batch.entries) {
    const std::string_view bytes = std::string_view(batch.bytes).substr(start, entry.end - start);
    start = entry.end;
    if (batch.kind == InputKind::kTable && !IsUtf8(bytes))
      throw Error("{}, row {}: `{}` is not UTF-8 text", batch.file, entry.line, options.json_key);
    if (batch.kind != InputKind::kJsonl) {
      consume(bytes, entry.ends);
      continue;
    }
    const std::vector<std::string> sentences =
        SentencesOfRecord(bytes, options.json_key, batch.file, entry.line);
    for (const std::string& sentence : sentences)
      consume(sentence, &sentence == &sentences.back() ? TextEnd::kDocument : TextEnd::kSequence);
  }
}

}  // namespace mplan
