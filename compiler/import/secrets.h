#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace mplan::importer {

// Whether a variable seems to hold a password, a token or a key.
bool IsSecret(const std::string& name, std::string_view value, bool is_exported);

// The words, with *** for each password that a flag spells out.
std::vector<std::string> WithoutPasswords(std::vector<std::string> words);

}  // namespace mplan::importer
