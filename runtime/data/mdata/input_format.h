// What an input file holds, when `--format` does not say.
#pragma once

#include <string>
#include <string_view>

namespace mplan {

// True for JSONL and false for prose. Any other structure is refused, with the way to read it. `start` is the
// first stretch of the file's text, and `name` is for messages.
bool IsJsonl(const std::string& path, const std::string& name, std::string_view start);

// Whether its ending is that of JSONL or of a table.
bool IsNamedAsRecords(const std::string& path);

}  // namespace mplan
