// The readers behind OpenTable, and what they share.
#pragma once

#include <arrow/io/file.h>
#include <arrow/result.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/data/mdata/tables/table.h"

namespace mplan {

struct TableFile {
  std::string path;
  std::string column;
  std::shared_ptr<arrow::io::ReadableFile> bytes;
  int64_t size = 0;

  // The index of `column` among the file's.
  int FindColumn(const std::vector<std::string>& names) const;
  [[noreturn]] void RefuseType(std::string_view type) const;
  // `place` is as "in its footer".
  [[noreturn]] void RefuseDamage(std::string_view place, std::string_view cause) const;

  template <typename T>
  T Require(arrow::Result<T> result, std::string_view place) const {
    if (!result.ok()) RefuseDamage(place, result.status().message());
    return result.MoveValueUnsafe();
  }
};

// How far `done` of `all` rows reach into so many bytes, if all rows were of one size.
inline int64_t Interpolate(int64_t bytes, int64_t done, int64_t all) {
  return all == 0 ? bytes : static_cast<int64_t>(static_cast<__int128>(bytes) * done / all);
}

std::unique_ptr<Table> OpenParquet(TableFile file);
// Arrow's IPC format: as a file, which is Feather 2 too, or as a stream.
std::unique_ptr<Table> OpenArrow(TableFile file, bool stream);

}  // namespace mplan
