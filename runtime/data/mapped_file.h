#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace mplan {

// A whole file, mapped read-only. It holds no descriptor, so a blend may have thousands.
//
// If the file is cut short or its file system fails, reads give zeros instead of ending the process. So
// what was read counts only after RequireReadable.
class MappedFile {
 public:
  enum class Change : uint8_t { kNone, kTouched, kWritten, kResized, kRemoved };

  explicit MappedFile(std::string path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  const std::string& path() const { return path_; }
  std::string_view bytes() const { return {static_cast<const char*>(address_), size_}; }

  // By default a read also fetches the file around it, which scattered reads of a large one only pay for.
  void ExpectScatteredReads(bool are_scattered) const;
  // Fetches these in one go.
  void WillRead(int64_t offset, int64_t bytes) const;

  void RequireReadable() const;
  // What has happened at the path since it was mapped. Each `touch` is reported once.
  Change Look() const;

 private:
  std::string path_;
  void* address_ = nullptr;
  size_t size_ = 0;
  mutable std::atomic<int64_t> written_at_ = 0;  // Nanoseconds.
  std::atomic<bool> failed_ = false;
};

}  // namespace mplan
