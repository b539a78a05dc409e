// The files that the inputs of `mdata tokenize` stand for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/mdata/documents.h"

namespace mplan {

struct Input {
  std::string path;
  std::optional<int64_t> size;  // None for a pipe.
  Range range = kWholeFile;
  // It was found in a folder that holds tables or JSONL, so plain text is unlikely to be meant.
  bool among_records = false;
};

// Replaces each folder by its files, and says on standard error what it leaves out. Throws if one is missing,
// or would be written by a dataset at `prefix`.
std::vector<Input> ListInputs(const std::vector<std::string>& arguments, const std::string& prefix);

// Throws if the file's start shows that it would be refused, which should not surface hours into the run.
void CheckInput(const Input& input, const DocumentOptions& options);

}  // namespace mplan
