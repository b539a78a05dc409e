// One line of JSONL, read as Python's json module reads it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace mplan {

// Rewrites what Python takes beyond the standard: NaN, the infinities and numbers beyond a double become 0,
// and half a surrogate pair becomes U+FFFD. Every byte keeps its place.
std::string ToStandardJson(std::string_view text);

// The string under the key, or the list of them. Errors name the file and the line's number.
std::vector<std::string> SentencesOfRecord(std::string_view line, const std::string& key,
                                           const std::string& file, int64_t number);

}  // namespace mplan
