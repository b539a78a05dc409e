#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "runtime/data/mdata/documents.h"

namespace mplan {

// Gathers one file's texts into batches. A position counts the file's bytes as they are stored.
class Batcher {
 public:
  Batcher(std::string file, InputKind kind, const std::function<void(DocumentBatch)>& consume);

  // `position` is how far the file has been read with this text.
  void Add(std::string_view text, int64_t line, TextEnd end, int64_t position);
  void Flush();

 private:
  std::string file_;
  InputKind kind_;
  const std::function<void(DocumentBatch)>& consume_;
  DocumentBatch batch_;
  int64_t position_ = 0;
};

}  // namespace mplan
