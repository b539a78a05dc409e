#include "runtime/data/dataset_writer.h"

#include <algorithm>
#include <cstdio>

#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

constexpr int64_t kChunkEntries = int64_t{1} << 14;

template <typename T>
std::span<const std::byte> BytesOf(const T& value) {
  return {reinterpret_cast<const std::byte*>(&value), sizeof(T)};
}

}  // namespace

DatasetWriter::DatasetWriter(const std::string& prefix, TokenType type)
    : bin_(prefix + ".bin"),
      idx_(prefix + ".idx"),
      bounds_(prefix + ".documents"),
      prefix_(prefix),
      header_{.token_type = type} {
  idx_.Append(BytesOf(header_));
  bounds_.Append(BytesOf(int64_t{0}));
}

std::vector<std::string> DatasetWriter::Paths(const std::string& prefix) {
  return {prefix + ".bin", prefix + ".idx", TokenizerRecordPath(prefix)};
}

std::vector<std::string> DatasetWriter::PartialPaths(const std::string& prefix) {
  return {PartialFile::PathFor(prefix + ".bin"), PartialFile::PathFor(prefix + ".idx"),
          PartialFile::PathFor(prefix + ".documents"), PartialFile::PathFor(TokenizerRecordPath(prefix))};
}

void DatasetWriter::Append(std::span<const int32_t> tokens) {
  tokens_ += std::ssize(tokens);
  sequence_length_ += std::ssize(tokens);
  if (sequence_length_ > INT32_MAX) {
    throw Error(
        "document {} has more than {} tokens, which is the most that {} can hold; cut it into several",
        documents() + 1, FormatCount(INT32_MAX), idx_.target());
  }
  VisitTokenType(header_.token_type, [&]<typename Stored>(Stored) {
    const std::vector<Stored> stored(tokens.begin(), tokens.end());
    bin_.Append(std::as_bytes(std::span(stored)));
  });
}

void DatasetWriter::EndSequence() {
  idx_.Append(BytesOf(static_cast<int32_t>(sequence_length_)));
  sequence_length_ = 0;
  ++header_.sequences;
}

void DatasetWriter::EndDocument() {
  bounds_.Append(BytesOf(static_cast<int64_t>(header_.sequences)));
  ++header_.document_bounds;
}

void DatasetWriter::AppendOffsets() {
  const auto sequences = static_cast<int64_t>(header_.sequences);
  const int64_t token_bytes = TokenBytes(header_.token_type);
  int64_t offset = 0;
  for (int64_t first = 0; first < sequences; first += kChunkEntries) {
    std::vector<int32_t> lengths(std::min(kChunkEntries, sequences - first));
    idx_.ReadAt(int64_t{sizeof(IndexHeader)} + first * int64_t{sizeof(int32_t)},
                std::as_writable_bytes(std::span(lengths)));
    for (const int32_t length : lengths) {
      idx_.Append(BytesOf(offset));
      offset += length * token_bytes;
    }
  }
}

void DatasetWriter::AppendDocumentBounds() {
  const int64_t count = documents() + 1;
  for (int64_t first = 0; first < count; first += kChunkEntries) {
    std::vector<int64_t> bounds(std::min(kChunkEntries, count - first));
    bounds_.ReadAt(first * int64_t{sizeof(int64_t)}, std::as_writable_bytes(std::span(bounds)));
    idx_.Append(std::as_bytes(std::span(bounds)));
  }
}

std::string DatasetWriter::Stamp() {
  return PairStamp(
      static_cast<int64_t>(header_.sequences), tokens_, [&](int64_t position, std::span<int64_t> run) {
        VisitTokenType(header_.token_type, [&]<typename Stored>(Stored) {
          std::vector<Stored> stored(run.size());
          bin_.ReadAt(position * int64_t{sizeof(Stored)}, std::as_writable_bytes(std::span(stored)));
          std::ranges::copy(stored, run.begin());
        });
      });
}

void DatasetWriter::Record(const TokenizerRecord& tokenizer, const nlohmann::json& part) {
  std::string record = EncodeTokenizerRecord(tokenizer, Stamp());
  if (!part.is_null()) {
    nlohmann::json content = nlohmann::json::parse(record);
    content["part"] = part;
    record = content.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  }
  record_.emplace(TokenizerRecordPath(prefix_)).Append(std::as_bytes(std::span(record)));
  record_->Sync();
}

void DatasetWriter::Finish() {
  AppendOffsets();
  AppendDocumentBounds();
  idx_.WriteAt(0, BytesOf(header_));
  bin_.Sync();
  idx_.Sync();
}

void DatasetWriter::Publish() {
  // The old index goes first, so that a crash here cannot pair it with the new tokens.
  std::remove(idx_.target().c_str());
  bin_.Publish();
  if (record_) record_->Publish();
  idx_.Publish();
}

}  // namespace mplan
