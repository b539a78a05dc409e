// Finding the parts that `mdata merge` is given.
#pragma once

#include <string>
#include <vector>

#include "runtime/data/mdata/part.h"
#include "runtime/data/tokenizer_record.h"

namespace mplan {

struct StoredPart {
  std::string prefix;
  TokenizerRecord tokenizer;
  PartRecord record;
};

// In their order. An argument is a part, any file of one, or the prefix that all were made for. Throws unless
// each part of one corpus is there once.
std::vector<StoredPart> FindParts(const std::vector<std::string>& arguments);

}  // namespace mplan
