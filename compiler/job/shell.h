// Users' paths as words of a bash script.
#pragma once

#include <set>
#include <string>
#include <string_view>

namespace mplan {

// One word in which $NAME, ${NAME}, $$ and a leading ~ mean what they do in a data path, and all
// else is text. The script stops if such a variable is unset or empty.
std::string ShellPath(std::string_view path);

// Likewise, but such a variable is taken as empty.
std::string LenientShellPath(std::string_view path);

// What the word would be in this process's environment. Empty if it lacks a variable.
std::string ExpandHere(std::string_view path);

// The variables that ShellPath would expand.
std::set<std::string> PathVariables(std::string_view path);

}  // namespace mplan
