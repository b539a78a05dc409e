#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "runtime/data/mdata/documents.h"

namespace mplan {

// Gathers one file's texts into batches. A position counts the file's bytes as they are stored.
//
// It keeps only the documents that start in its range. A document starts at the position that came with the
// end of the one before, so a reader must give the same positions whatever the range.
class Batcher {
 public:
  Batcher(std::string file, InputKind kind, Range range, const std::function<void(DocumentBatch)>& consume);

  // `position` is how far the file has been read with this text.
  void Add(std::string_view text, int64_t line, TextEnd end, int64_t position);
  void Flush();

  // Whether it keeps the current document, and whether it will keep no more.
  bool IsKeeping() const { return start_ >= range_.begin && !IsDone(); }
  bool IsDone() const { return start_ >= range_.end; }
  // Whether the documents up to there need not be added.
  bool MaySkipTo(int64_t position) const { return position < range_.begin; }

 private:
  std::string file_;
  InputKind kind_;
  Range range_;
  const std::function<void(DocumentBatch)>& consume_;
  DocumentBatch batch_;
  int64_t start_ = 0;  // Of the current document.
  int64_t counted_;    // How far the batches have reported progress.
};

}  // namespace mplan
