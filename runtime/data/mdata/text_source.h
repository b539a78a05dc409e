#pragma once

#include <iconv.h>
#include <zlib.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/data/mdata/zstd_stream.h"

namespace mplan {

// The text of a file, or of standard input for "-". Undoes gzip and zstd, and converts UTF-16 that starts
// with a byte-order mark to UTF-8.
class TextSource {
 public:
  // Only the last stretch may have fewer bytes.
  static constexpr size_t kShortestStretch = 32'000;

  explicit TextSource(const std::string& path);

  const std::string& name() const { return name_; }
  // How much of the file, as it is stored, has been read. Zero for a pipe.
  int64_t position() const { return position_; }

  // The next stretch, or nothing at the end.
  std::string Read();

 private:
  std::string Start();
  std::string ReadBytes();
  std::string ReadUnpacked();
  std::string ConvertUtf16(std::string_view bytes);

  std::string name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  int64_t position_ = 0;
  bool started_ = false;
  std::optional<ZstdStream> zstd_;
  std::unique_ptr<void, int (*)(iconv_t)> utf16_;
  std::string unconverted_;  // A character that the end of a stretch cut in two.
};

}  // namespace mplan
