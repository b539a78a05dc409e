#include "runtime/data/indexed_dataset.h"

#include <algorithm>
#include <filesystem>
#include <utility>
#include <vector>

#include "support/error.h"
#include "support/hash.h"
#include "support/units.h"

namespace mplan {
namespace {

constexpr std::string_view kRemake = "copy the pair again, or tokenize the text again";

// Each run may cost a seek on a network file system.
constexpr int64_t kRuns = 16;
constexpr int64_t kRunTokens = 16384;
constexpr int64_t kRunSequences = 4096;

std::vector<Range> SpreadRuns(int64_t size, int64_t length) {
  if (size <= kRuns * length) return {{0, size}};
  std::vector<Range> runs;
  for (int64_t run = 0; run < kRuns; ++run) {
    const int64_t begin = (size - length) * run / (kRuns - 1);
    runs.push_back({begin, begin + length});
  }
  return runs;
}

// A file that cannot be examined counts as present, so that opening it reports the true cause.
bool Missing(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::status(path, ignored).type() == std::filesystem::file_type::not_found;
}

std::string FindPrefix(const std::string& path) {
  std::string prefix = Missing(path + ".idx") ? StripDatasetEnding(path) : path;
  const bool no_idx = Missing(prefix + ".idx");
  const bool no_bin = Missing(prefix + ".bin");
  if (no_idx && no_bin) {
    if (!Missing(prefix + "_text_document.idx")) {
      throw Error("{0}.idx and {0}.bin do not exist; did you mean {0}_text_document?", prefix);
    }
    throw Error(
        "{0}.idx and {0}.bin do not exist; give the path that the two files share, "
        "or make them with `mdata tokenize`",
        prefix);
  }
  if (no_idx || no_bin) {
    throw Error("{}{} does not exist, and a dataset needs both its .bin and its .idx; {}", prefix,
                no_idx ? ".idx" : ".bin", kRemake);
  }
  return prefix;
}

void CheckIndexSize(const IndexHeader& header, const MappedFile& idx) {
  const uint64_t size = idx.bytes().size();
  const uint64_t sequences = header.sequences;
  const uint64_t bounds = header.document_bounds;
  const uint64_t expected = sizeof(header) + 12 * sequences + 8 * bounds;
  // The first two conditions catch counts so large that `expected` wrapped around.
  if (sequences > size || bounds > size || size < expected) {
    throw Error("{} is truncated: its {} bytes cannot hold the {} sequences that it lists; {}", idx.path(),
                size, sequences, kRemake);
  }
  if (sequences > UINT32_MAX) {
    throw Error("{} lists {} sequences, and the limit is {}; cut it into several datasets", idx.path(),
                FormatCount(static_cast<int64_t>(sequences)), FormatCount(UINT32_MAX));
  }
  // Megatron's multimodal writer appends one byte a sequence.
  if (bounds == 0 || (size != expected && size != expected + sequences)) {
    throw Error("{} is damaged: it has {} bytes, which does not fit its header; {}", idx.path(), size,
                kRemake);
  }
}

IndexHeader ReadHeader(const MappedFile& idx) {
  IndexHeader header;
  const std::string_view bytes = idx.bytes();
  if (!std::string_view(header.magic.data(), header.magic.size())
           .starts_with(bytes.substr(0, header.magic.size()))) {
    throw Error(
        "{} is not a Megatron index: it does not start with MMIDIDX; tokenize the text with "
        "`mdata tokenize`, or with Megatron's mmap format",
        idx.path());
  }
  if (bytes.size() < sizeof(header)) {
    throw Error("{} is truncated: its {} bytes are less than a header; {}", idx.path(), bytes.size(),
                kRemake);
  }
  std::memcpy(&header, bytes.data(), sizeof(header));
  if (const uint64_t version = header.version; version != 1) {
    throw Error("{} has index version {}, and only version 1 can be read; {}", idx.path(), version, kRemake);
  }
  if (TokenTypeName(header.token_type).empty()) {
    throw Error("{} has token type {}, which is not an integer type; {}", idx.path(),
                static_cast<int>(header.token_type), kRemake);
  }
  CheckIndexSize(header, idx);
  return header;
}

}  // namespace

IndexedDataset::IndexedDataset(const std::string& path, Check check)
    : prefix_(FindPrefix(path)),
      idx_(prefix_ + ".idx"),
      bin_(prefix_ + ".bin"),
      header_(ReadHeader(idx_)),
      token_bytes_(TokenBytes(header_.token_type)),
      lengths_(idx_.bytes().data() + sizeof(IndexHeader)),
      offsets_(lengths_ + sizeof(int32_t) * header_.sequences) {
  for (const MappedFile* file : {&idx_, &bin_}) file->ExpectScatteredReads(check == Check::kSizes);
  check == Check::kWholeIndex ? CheckLayout() : CheckSizes();
  fingerprint_ = Fingerprint();
}

void IndexedDataset::CheckSizes() const {
  const int64_t last = sequences() - 1;
  const int64_t end = last < 0 ? 0 : (Start(last) + Length(last)) * token_bytes_;
  if (std::cmp_not_equal(end, bin_.bytes().size())) CheckLayout();
}

void IndexedDataset::CheckLayout() const {
  const std::scoped_lock lock(mutex_);
  if (!is_checked_) CheckSequences();
  is_checked_ = true;
}

void IndexedDataset::CheckSequences() const {
  idx_.ExpectScatteredReads(false);
  int64_t end = 0;
  for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
    const auto offset = Load<int64_t>(offsets_, sequence);
    if (offset != end || Length(sequence) < 0) {
      throw Error("{} is damaged: sequence {} has length {} and offset {}, where offset {} should follow; {}",
                  idx_.path(), sequence, Length(sequence), offset, end, kRemake);
    }
    end += Length(sequence) * token_bytes_;
  }
  if (const auto size = static_cast<int64_t>(bin_.bytes().size()); size != end) {
    throw Error("{} {}: it has {} bytes, and {} describes {}; {}", bin_.path(),
                size < end ? "is truncated or belongs to another index" : "does not match its index",
                FormatCount(size), idx_.path(), FormatCount(end), kRemake);
  }
}

int64_t IndexedDataset::DocumentOf(int64_t sequence) const {
  if (documents() == sequences() || documents() < 1) return sequence;
  const char* bounds = offsets_ + sizeof(int64_t) * header_.sequences;
  int64_t first = 0;
  for (int64_t end = documents(); end - first > 1;) {
    const int64_t middle = first + (end - first) / 2;
    (Load<int64_t>(bounds, middle) <= sequence ? first : end) = middle;
  }
  return first;
}

int64_t IndexedDataset::Start(int64_t sequence) const {
  if (sequence == sequences()) return tokens();
  const int64_t start = Load<int64_t>(offsets_, sequence) / token_bytes_;
  CheckPlace(start, 0);
  return start;
}

void IndexedDataset::CheckPlace(int64_t position, size_t count) const {
  if (position >= 0 && position <= tokens() - static_cast<int64_t>(count)) return;
  CheckSequences();
  throw Error("{} points outside {}; {}", idx_.path(), bin_.path(), kRemake);
}

void IndexedDataset::RequireUnchanged() const {
  using Change = MappedFile::Change;
  for (const MappedFile* file : {&bin_, &idx_}) {
    const Change change = file->Look();
    if (change == Change::kNone || (change == Change::kTouched && Fingerprint() == fingerprint_)) {
      file->RequireReadable();
      continue;
    }
    throw Error(
        "{} {} while the run was reading it; put the dataset back as it was, and the run resumes from its "
        "last checkpoint",
        file->path(),
        change == Change::kRemoved   ? "was moved or removed"
        : change == Change::kResized ? "changed its size"
                                     : "was written to");
  }
}

void IndexedDataset::Read(int64_t position, std::span<int32_t> tokens, int64_t vocab) const {
  CheckPlace(position, tokens.size());
  bin_.WillRead(position * token_bytes_, std::ssize(tokens) * token_bytes_);
  VisitTokenType(token_type(), [&]<typename Stored>(Stored) {
    const char* stored = bin_.bytes().data();
    int64_t at = position;
    for (int32_t& token : tokens) {
      const auto id = int64_t{Load<Stored>(stored, at)};
      if (id < 0 || id >= vocab) RefuseToken(at, vocab);
      token = static_cast<int32_t>(id);
      ++at;
    }
  });
}

void IndexedDataset::ReadUnchecked(int64_t position, std::span<int64_t> tokens) const {
  CheckPlace(position, tokens.size());
  VisitTokenType(token_type(), [&]<typename Stored>(Stored) {
    const char* stored = bin_.bytes().data();
    int64_t at = position;
    for (int64_t& token : tokens) token = int64_t{Load<Stored>(stored, at++)};
  });
}

void IndexedDataset::RefuseToken(int64_t position, int64_t vocab) const {
  int64_t id = 0;
  ReadUnchecked(position, {&id, 1});
  if (id < 0) {
    throw Error("{} holds the negative token id {} at position {}, so it is damaged; {}", bin_.path(), id,
                position, kRemake);
  }
  throw Error(
      "{} holds token id {} at position {}, beyond the model's vocabulary of {}; set `model.vocab` to the "
      "size of the tokenizer that made this file, or tokenize the text with the model's tokenizer",
      bin_.path(), id, position, vocab);
}

// An offset is the sum of all lengths before it, so the runs of the index also speak for what lies between.
std::string IndexedDataset::Fingerprint() const {
  uint64_t hash = Hash(fmt::format("{} {}", sequences(), tokens()));
  const auto add = [&hash](const std::vector<int64_t>& values) {
    hash = Hash({reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes()}, hash);
  };
  constexpr int64_t kOffsetBytes = sizeof(int64_t);
  for (const Range run : SpreadRuns(sequences(), kRunSequences))
    idx_.WillRead(offsets_ - idx_.bytes().data() + run.begin * kOffsetBytes, run.size() * kOffsetBytes);
  for (const Range run : SpreadRuns(tokens(), kRunTokens))
    bin_.WillRead(run.begin * token_bytes_, run.size() * token_bytes_);
  for (const Range run : SpreadRuns(sequences(), kRunSequences)) {
    std::vector<int64_t> starts;
    for (int64_t sequence = run.begin; sequence < run.end; ++sequence) starts.push_back(Start(sequence));
    add(starts);
  }
  for (const Range run : SpreadRuns(tokens(), kRunTokens)) {
    std::vector<int64_t> ids(run.size());
    ReadUnchecked(run.begin, ids);
    add(ids);
  }
  return fmt::format("{:016x}", hash);
}

void IndexedDataset::CheckVocabulary(int64_t vocab) const {
  for (const Range run : SpreadRuns(tokens(), kRunTokens)) {
    std::vector<int32_t> ids(run.size());
    Read(run.begin, ids, vocab);
  }
}

}  // namespace mplan
