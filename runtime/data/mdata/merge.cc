#include <algorithm>
#include <filesystem>
#include <vector>

#include "runtime/checkpoint/file.h"
#include "runtime/data/indexed_dataset.h"
#include "runtime/data/mdata/commands.h"
#include "runtime/data/mdata/output.h"
#include "runtime/data/mdata/progress_bar.h"
#include "runtime/data/mdata/stored_parts.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

// Reads an array from a file in order. Mapping it would count the whole part against the job's memory.
template <typename T>
class ArrayReader {
 public:
  ArrayReader(const std::string& path, int64_t offset, int64_t count)
      : path_(path), file_(path, File::Mode::kRead), offset_(offset), unread_(count) {}

  // At least one, and at most so many.
  std::span<const T> Take(int64_t most) {
    if (left_.empty()) Refill();
    const std::span<const T> taken = left_.first(std::min(most, std::ssize(left_)));
    left_ = left_.subspan(taken.size());
    return taken;
  }

  T Next() { return Take(1).front(); }

 private:
  void Refill() {
    if (unread_ == 0) throw Damage(path_, "it is shorter than its part's index says");
    chunk_.resize(std::min<int64_t>(unread_, kMiB / sizeof(T)));
    file_.Read(offset_, std::as_writable_bytes(std::span(chunk_)));
    left_ = chunk_;
    offset_ += left_.size_bytes();
    unread_ -= std::ssize(chunk_);
  }

  std::string path_;
  File file_;
  int64_t offset_;
  int64_t unread_;
  std::vector<T> chunk_;
  std::span<const T> left_;
};

struct Source {
  const StoredPart& part;
  TokenType type;
  int64_t sequences;
  int64_t documents;
  int64_t tokens;
};

// Those that hold anything, with their files' sizes checked.
std::vector<Source> Measure(const std::vector<StoredPart>& parts) {
  std::vector<Source> sources;
  int64_t sequences = 0;
  for (const StoredPart& part : parts) {
    if (part.record.documents == 0) continue;
    const IndexedDataset dataset(part.prefix, IndexedDataset::Check::kSizes);
    sources.push_back(
        {part, dataset.token_type(), dataset.sequences(), dataset.documents(), dataset.tokens()});
    sequences += dataset.sequences();
  }
  if (sources.empty()) throw Error("there is no text in any part, so nothing was written");
  if (sequences > UINT32_MAX) {
    throw Error(
        "the parts have {} sequences, and a dataset's limit is {}; list them in `data.paths` as they are",
        FormatCount(sequences), FormatCount(UINT32_MAX));
  }
  return sources;
}

template <typename Stored>
void Copy(const Source& source, DatasetWriter& writer, ProgressBar& progress) {
  const std::string& prefix = source.part.prefix;
  const int64_t header = sizeof(IndexHeader);
  ArrayReader<Stored> tokens(prefix + ".bin", 0, source.tokens);
  ArrayReader<int32_t> lengths(prefix + ".idx", header, source.sequences);
  // After the lengths, the offsets and the first bound, which is 0.
  ArrayReader<int64_t> bounds(prefix + ".idx", header + 12 * source.sequences + 8, source.documents);
  ContentChecksum checksum;
  std::vector<int32_t> ids;
  for (int64_t sequence = 1, bound = 0; sequence <= source.sequences; ++sequence) {
    if (bound < sequence) bound = bounds.Next();
    for (int64_t left = lengths.Next(); left > 0; left -= std::ssize(ids)) {
      const std::span<const Stored> stored = tokens.Take(left);
      ids.assign(stored.begin(), stored.end());
      writer.Append(ids);
      checksum.Append(ids);
      progress.Advance(std::ssize(ids), std::ssize(ids));
    }
    writer.EndSequence();
    if (sequence == bound) writer.EndDocument();
    checksum.EndSequence(sequence == bound);
  }
  if (checksum.value() != source.part.record.checksum)
    throw Error("{} does not match the checksum that its task stored; copy or make that part again", prefix);
}

void RefuseToReplacePart(const std::string& prefix, const std::vector<StoredPart>& parts) {
  for (const StoredPart& part : parts) {
    std::error_code ignored;
    if (std::filesystem::equivalent(part.prefix + ".idx", prefix + ".idx", ignored))
      throw Error("{} is a part, and the output would replace it; choose another `-o`", part.prefix);
  }
}

}  // namespace

void Run(const MergeCommand& command) {
  const std::string prefix = StripDatasetEnding(command.output);
  const std::vector<StoredPart> parts = FindParts(command.parts);
  RefuseToReplacePart(prefix, parts);
  const std::vector<Source> sources = Measure(parts);
  Output output(prefix, sources.front().type, command.force);
  {
    int64_t tokens = 0;
    for (const Source& source : sources) tokens += source.tokens;
    ProgressBar progress("merging", tokens);
    for (const Source& source : sources)
      VisitTokenType(source.type,
                     [&]<typename Stored>(Stored) { Copy<Stored>(source, output.writer(), progress); });
  }
  output.Publish(parts.front().tokenizer);
  fmt::print("{}, from {} part{}, which can now be deleted\n", output.Summary(),
             FormatCount(std::ssize(parts)), parts.size() == 1 ? "" : "s");
}

}  // namespace mplan
