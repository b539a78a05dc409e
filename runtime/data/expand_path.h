#pragma once

#include <filesystem>
#include <string_view>

namespace mplan {

// Replaces $NAME, ${NAME} and a leading ~ with their values here, and $$ with one dollar sign.
// A variable that is unset or empty is an error.
std::filesystem::path ExpandPath(std::string_view path);

// The folder of that name in MPLAN_CACHE, or else in the user's cache. Empty if there is neither.
std::filesystem::path UserCacheFolder(std::string_view name);

}  // namespace mplan
