// A table's file holds 64-bit words: a mark, the number of arrays and the bytes of each. The arrays follow,
// each padded to whole words.
#include "runtime/data/samples/table.h"

#include <random>

#include "runtime/checkpoint/file.h"
#include "schema/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMark = 0x31726564726f706d;  // "mporder1"
constexpr int64_t kWordBytes = sizeof(uint64_t);

uint64_t Padded(uint64_t bytes) { return CeilDiv(static_cast<int64_t>(bytes), kWordBytes) * kWordBytes; }

}  // namespace

std::optional<Table> Table::Map(const fs::path& path) {
  if (std::error_code ignored; !is_regular_file(path, ignored)) return std::nullopt;
  Table table;
  table.file_ = std::make_shared<const MappedFile>(path);
  table.file_->ExpectScatteredReads(true);
  std::string_view rest = table.file_->bytes();
  const std::span words(reinterpret_cast<const uint64_t*>(rest.data()), rest.size() / kWordBytes);
  if (words.size() < 2 || words[0] != kMark || words[1] > words.size() - 2) return std::nullopt;
  rest.remove_prefix((2 + words[1]) * kWordBytes);
  for (const uint64_t bytes : words.subspan(2, words[1])) {
    if (bytes > rest.size() || Padded(bytes) > rest.size()) return std::nullopt;
    table.arrays_.push_back(rest.substr(0, bytes));
    rest.remove_prefix(Padded(bytes));
  }
  return table;
}

void Table::Save(const fs::path& path) const {
  CreateFolders(path.parent_path());
  // Processes on other nodes may have this one's id.
  const fs::path partial = fmt::format("{}.{:08x}.partial", path.string(), std::random_device()());
  std::error_code ignored;
  try {
    const File file(partial, File::Mode::kCreate);
    int64_t size = 0;
    const auto append = [&](std::span<const std::byte> bytes) {
      file.Write(size, bytes);
      size += std::ssize(bytes);
    };
    std::vector<uint64_t> header = {kMark, arrays_.size()};
    for (const std::string_view array : arrays_) header.push_back(array.size());
    append(std::as_bytes(std::span(header)));
    for (const std::string_view array : arrays_) {
      append(std::as_bytes(std::span(array)));
      append(std::vector<std::byte>(Padded(array.size()) - array.size()));
    }
    file.Sync();
    // On NFS, replacing another process's copy would take it from under those that have mapped it.
    if (!Map(path)) Rename(partial, path);
  } catch (const Error&) {
    remove(partial, ignored);
    throw;
  }
  remove(partial, ignored);
}

void Table::RefuseDamage() const {
  RequireReadable();
  throw Error("the sample order{} does not fit its dataset{}", file_ ? " in " + file_->path() : "",
              file_ ? "; remove that file, and it will be built again" : "");
}

void Table::RequireReadable() const {
  if (file_) file_->RequireReadable();
}

}  // namespace mplan
