#include "runtime/data/mdata/text_source.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "runtime/data/mdata/tables/signatures.h"
#include "support/error.h"

namespace mplan {
namespace {

constexpr unsigned kStretchBytes = 1U << 16;

// No `--format` makes text of these.
void RefuseOtherFormats(std::string_view start, std::string_view name) {
  using namespace std::string_view_literals;
  struct Format {
    size_t offset;
    std::string_view signature;
    std::string_view kind;
    std::string_view way;  // A command that prints its text, or advice.
    bool is_command = false;
  };
  constexpr std::string_view kAsFile = "name it as an input of its own, unpacked and not through a pipe";
  constexpr std::array kFormats = {
      Format{4, "1AY&SY", "a bzip2 file", "bzcat", true},
      Format{0, "\xfd\x37zXZ", "an xz file", "xzcat", true},
      Format{0, "\x04\x22\x4d\x18", "an LZ4 file", "lz4cat", true},
      Format{0, "PK\x03\x04", "a zip file", "unzip -p", true},
      Format{0, "7z\xbc\xaf\x27\x1c", "a 7-Zip file", "7z x -so", true},
      Format{257, "ustar\0"sv, "a tar file", "tar -xOf", true},
      Format{257, "ustar  \0"sv, "a tar file", "tar -xOf", true},
      Format{0, "\x1f\x8b\x08", "packed twice", "zcat", true},
      Format{0, kParquetSignature, "a Parquet file", kAsFile},
      Format{0, kArrowFileSignature, "an Arrow file", kAsFile},
      Format{0, kArrowStreamSignature, "an Arrow stream", kAsFile},
      Format{0, "%PDF-", "a PDF file", "extract its text"},
      Format{0, "MMIDIDX\0"sv, "a dataset's index", "name the dataset in `data.paths`"},
      Format{0, "version https://git-lfs", "only a Git LFS pointer", "fetch the file with `git lfs pull`"}};
  for (const auto& [offset, signature, kind, way, is_command] : kFormats) {
    if (!start.substr(std::min(offset, start.size())).starts_with(signature)) continue;
    if (is_command) throw Error("{} is {}; use `{} FILE | mdata tokenize - -o PREFIX`", name, kind, way);
    throw Error("{} is {}; {}", name, kind, way);
  }
}

}  // namespace

TextSource::TextSource(const std::string& path)
    : name_(path == "-" ? "standard input" : path),
      file_(path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rb"), gzclose),
      utf16_(nullptr, iconv_close) {
  if (!file_) throw Error("cannot read {}: {}", name_, std::strerror(errno));
}

std::string TextSource::Read() {
  std::string bytes = std::exchange(started_, true) ? ReadUnpacked() : Start();
  return utf16_ ? ConvertUtf16(bytes) : bytes;
}

// Reads the first stretch, and learns the format from it.
std::string TextSource::Start() {
  std::string bytes = ReadBytes();
  if (ZstdStream::Recognizes(bytes)) {
    zstd_.emplace(name_, std::move(bytes));
    bytes = ReadUnpacked();
  }
  RefuseOtherFormats(bytes, name_);
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (reinterpret_cast<intptr_t>(converter) == -1) {
      throw Error("{} is UTF-16, which this system cannot convert; save it as UTF-8", name_);
    }
    utf16_.reset(converter);
  }
  return bytes;
}

std::string TextSource::ReadUnpacked() {
  return zstd_ ? zstd_->Read(kStretchBytes, [this] { return ReadBytes(); }) : ReadBytes();
}

// zlib passes on whatever is not gzip as it is.
std::string TextSource::ReadBytes() {
  std::string bytes(kStretchBytes, '\0');
  const int count = gzread(file_.get(), bytes.data(), kStretchBytes);
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) throw Error("cannot read {}: {}", name_, std::strerror(errno));
  if (count < 0 || status != Z_OK) {
    throw Error("{} is a {} gzip file; copy it again", name_,
                status == Z_BUF_ERROR ? "truncated" : "damaged");
  }
  position_ = std::max<int64_t>(gzoffset(file_.get()), 0);
  bytes.resize(count);
  return bytes;
}

std::string TextSource::ConvertUtf16(std::string_view bytes) {
  unconverted_ += bytes;
  std::string text(2 * unconverted_.size(), '\0');
  char* input = unconverted_.data();
  char* output = text.data();
  size_t input_left = unconverted_.size();
  size_t output_left = text.size();
  iconv(utf16_.get(), &input, &input_left, &output, &output_left);
  if (input_left > 0 && (errno != EINVAL || bytes.size() < kStretchBytes)) {
    throw Error("{} starts as UTF-16, but is truncated or not valid UTF-16; save it as UTF-8", name_);
  }
  unconverted_.erase(0, unconverted_.size() - input_left);
  text.resize(text.size() - output_left);
  return text;
}

}  // namespace mplan
