#include "runtime/data/mdata/tables/table.h"

#include <arrow/buffer.h>
#include <arrow/config.h>
#include <arrow/memory_pool.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "runtime/data/mdata/tables/formats.h"
#include "runtime/data/mdata/tables/signatures.h"
#include "support/error.h"

namespace mplan {

int TableFile::FindColumn(const std::vector<std::string>& names) const {
  const auto count = std::ranges::count(names, column);
  if (count > 1) throw Error("{} has {} columns named `{}`; rename all but the text's", path, count, column);
  if (count == 0) {
    throw Error("{} has no column `{}` (it has: {}); name the text's column with `--column`", path, column,
                fmt::join(names, ", "));
  }
  return static_cast<int>(std::ranges::find(names, column) - names.begin());
}

void TableFile::RefuseType(std::string_view type) const {
  throw Error("{}: the column `{}` must hold strings or lists of strings, but its type is {}", path, column,
              type);
}

void TableFile::RefuseDamage(std::string_view place, std::string_view cause) const {
  throw Error("{} cannot be read {} ({}); if it is truncated or damaged, copy it again", path, place,
              cause.substr(0, cause.find('\n')));
}

std::unique_ptr<Table> OpenTable(const std::string& path, const std::string& column) {
  std::error_code ignored;
  if (path == "-" || !std::filesystem::is_regular_file(path, ignored)) return nullptr;
  // Arrow's own allocator keeps far more memory than it has given out.
  auto opened = arrow::io::ReadableFile::Open(path, arrow::system_memory_pool());
  if (!opened.ok()) throw Error("cannot read {}: {}", path, opened.status().ToString());
  TableFile file{.path = path, .column = column, .bytes = *opened};
  file.size = file.Require(file.bytes->GetSize(), "at its end");
  const std::string start =
      file.Require(file.bytes->Read(kArrowFileSignature.size()), "at its start")->ToString();
  if (const arrow::Status status = file.bytes->Seek(0); !status.ok())
    file.RefuseDamage("at its start", status.message());
  if (start.starts_with(kParquetSignature)) return OpenParquet(std::move(file));
  if (start.starts_with(kArrowFileSignature)) return OpenArrow(std::move(file), /*stream=*/false);
  if (start.starts_with(kArrowStreamSignature)) return OpenArrow(std::move(file), /*stream=*/true);
  return nullptr;
}

std::string ArrowVersion() { return arrow::GetBuildInfo().version_string; }

}  // namespace mplan
