// The first bytes of each format of tables.
#pragma once

#include <string_view>

namespace mplan {

inline constexpr std::string_view kParquetSignature = "PAR1\x15";
inline constexpr std::string_view kArrowFileSignature{"ARROW1\0", 7};
inline constexpr std::string_view kArrowStreamSignature = "\xff\xff\xff\xff";

}  // namespace mplan
