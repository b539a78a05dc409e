#pragma once

#include <string>
#include <vector>

namespace mplan {

// A config's lines as diagnostics may quote them: empty where one may hold a value of `job.environment`. It
// goes by the text alone, because a line that is misspelt or is not TOML is the likeliest to be quoted.
std::vector<std::string> WithoutSecretLines(std::vector<std::string> lines);

}  // namespace mplan
