#include "runtime/data/mdata/batcher.h"

#include <utility>

namespace mplan {
namespace {

// A table may have any number of empty rows.
constexpr size_t kBatchEntries = 1 << 14;

}  // namespace

Batcher::Batcher(std::string file, InputKind kind, const std::function<void(DocumentBatch)>& consume)
    : file_(std::move(file)), kind_(kind), consume_(consume) {}

void Batcher::Add(std::string_view text, int64_t line, TextEnd end, int64_t position) {
  batch_.bytes += text;
  batch_.entries.push_back({.end = batch_.bytes.size(), .line = line, .ends = end});
  batch_.file_bytes += position - std::exchange(position_, position);
  // The end token joins a document's last sentence, so its sentences stay in one batch.
  if (end == TextEnd::kSequence) return;
  if (std::ssize(batch_.bytes) >= kBatchBytes || batch_.entries.size() >= kBatchEntries) Flush();
}

void Batcher::Flush() {
  if (batch_.entries.empty()) return;
  batch_.file = file_;
  batch_.kind = kind_;
  consume_(std::exchange(batch_, {}));
}

}  // namespace mplan
