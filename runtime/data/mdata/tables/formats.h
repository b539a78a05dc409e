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

std::unique_ptr<Table> OpenParquet(TableFile file);
// Arrow's IPC format: as a file, which is Feather 2 too, or as a stream.
std::unique_ptr<Table> OpenArrow(TableFile file, bool stream);

}  // namespace mplan
