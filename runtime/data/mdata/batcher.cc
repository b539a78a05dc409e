#include "runtime/data/mdata/batcher.h"

#include <algorithm>
#include <utility>

namespace mplan {
namespace {

// A table may have any number of empty rows.
constexpr size_t kBatchEntries = 1 << 14;

}  // namespace

Batcher::Batcher(std::string file, InputKind kind, Range range,
                 const std::function<void(DocumentBatch)>& consume)
    : file_(std::move(file)), kind_(kind), range_(range), consume_(consume), counted_(range.begin) {}

void Batcher::Add(std::string_view text, int64_t line, TextEnd end, int64_t position) {
  const bool is_kept = IsKeeping();
  if (end == TextEnd::kDocument) start_ = position;
  if (!is_kept) return;
  batch_.bytes += text;
  batch_.entries.push_back({.end = batch_.bytes.size(), .line = line, .ends = end});
  position = std::min(position, range_.end);
  batch_.file_bytes += position - std::exchange(counted_, position);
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
