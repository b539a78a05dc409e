// Parquet and Arrow files, in which each row of one column is a document.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "runtime/data/mdata/batcher.h"

namespace mplan {

class Table {
 public:
  virtual ~Table() = default;
  // Streams the column, once. Returns how many of the rows that the batcher kept were null.
  virtual int64_t Read(Batcher& batcher) = 0;
};

// Nothing, unless the path is a regular file that starts as a table does. Throws unless the column holds
// strings or lists of them.
std::unique_ptr<Table> OpenTable(const std::string& path, const std::string& column);

std::string ArrowVersion();

}  // namespace mplan
