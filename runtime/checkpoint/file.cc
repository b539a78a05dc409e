#include "runtime/checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

namespace mplan {
namespace {

[[noreturn]] void Fail(std::string_view action, const std::filesystem::path& path) {
  throw Error("cannot {} {}: {}", action, path.string(), std::strerror(errno));
}

int Open(const std::filesystem::path& path, File::Mode mode) {
  const bool reads = mode == File::Mode::kRead;
  const int flags = reads ? O_RDONLY : O_RDWR | O_CREAT | (mode == File::Mode::kCreate ? O_TRUNC : 0);
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor >= 0) return descriptor;
  if (reads && errno == ENOENT) throw Damage(path, "it is missing");
  Fail(reads ? "read" : "write", path);
}

}  // namespace

File::File(std::filesystem::path path, Mode mode) : path_(std::move(path)), descriptor_(Open(path_, mode)) {}

File::~File() { close(descriptor_); }

int64_t File::Size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) Fail("read", path_);
  return status.st_size;
}

void File::Read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (done == 0) throw Damage(path_, "it is cut short");
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) Fail("read", path_);
    offset += done;
    bytes = bytes.subspan(done);
  }
}

void File::Write(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) Fail("write", path_);
    offset += done;
    bytes = bytes.subspan(done);
  }
}

// Some file systems cannot sync a folder, and say so with EINVAL.
void File::Sync() const {
  if (fsync(descriptor_) != 0 && errno != EINVAL) Fail("write", path_);
}

std::string ReadWholeFile(const std::filesystem::path& path) {
  const File file(path, File::Mode::kRead);
  std::string text(file.Size(), '\0');
  file.Read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void WriteDurably(const std::filesystem::path& path, std::string_view bytes) {
  const File file(path, File::Mode::kCreate);
  file.Write(0, std::as_bytes(std::span(bytes)));
  file.Sync();
}

void SyncFolder(const std::filesystem::path& folder) {
  File(folder.empty() ? "." : folder, File::Mode::kRead).Sync();
}

void CreateFolders(const std::filesystem::path& folder) {
  std::error_code error;
  create_directories(folder, error);
  if (error) throw Error("cannot create the folder {}: {}", folder.string(), error.message());
}

std::vector<std::filesystem::path> ReadFolder(const std::filesystem::path& folder) {
  std::error_code error;
  std::vector<std::filesystem::path> paths;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  if (error) throw Error("cannot read the folder {}: {}", folder.string(), error.message());
  std::ranges::sort(paths);
  return paths;
}

void Rename(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) Fail(fmt::format("rename {} to", from.string()), to);
  SyncFolder(to.parent_path());
}

std::string Checksum(std::span<const std::byte> bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

}  // namespace mplan
