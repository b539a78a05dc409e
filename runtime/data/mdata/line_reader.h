#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/data/mdata/text_source.h"

namespace mplan {

// Lines without their LF, CRLF or CR endings and without byte-order marks.
class LineReader {
 public:
  explicit LineReader(const std::string& path) : source_(path) {}

  // The first stretch of the text, until Next is called.
  std::string_view Peek() { return HasText() ? stretch_ : std::string_view(); }
  // Moves to the next line, or returns false at the end.
  bool Next();
  const std::string& line() const { return line_; }
  bool blank() const { return line_.find_first_not_of(" \t\f\v") == std::string::npos; }
  int64_t number() const { return number_; }
  const TextSource& source() const { return source_; }
  // "corpus.txt:12"
  std::string Place() const;

 private:
  bool HasText();

  TextSource source_;
  std::string stretch_;
  size_t at_ = 0;
  bool after_cr_ = false;
  std::string line_;
  int64_t number_ = 0;
};

}  // namespace mplan
