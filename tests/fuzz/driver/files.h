// An input that stands for a folder. Each file follows a line `=== NAME`.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tests/fuzz/driver/target.h"

namespace mplan::fuzz {

using Files = std::map<std::string, std::string>;  // By name.

Files Unpack(const std::string& input);

// Makes them all that the working folder holds.
void Lay(const Files& files);

std::vector<std::string> Lines(const std::string& text);

// Changes one file: its bytes, or one number or word in it.
void MutateFiles(std::string& input, Random& random, const ByteMutator& mutate_bytes);

}  // namespace mplan::fuzz
