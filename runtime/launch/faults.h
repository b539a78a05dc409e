// What the ranks leave for whoever may start them again: the job script, or `--restarts`. It names two files.
#pragma once

#include <exception>
#include <string_view>

namespace mplan {

// Each line is a kind of fault, a rank and a node, with `-` for what is not known. The first is the cause.
inline constexpr const char* kFaultFileVariable = "MRUN_FAULT_FILE";
// One line, which starts with the newest checkpoint's step and the last step that ended. See TimeAccount.
inline constexpr const char* kProgressFileVariable = "MRUN_PROGRESS_FILE";

inline constexpr std::string_view kDied = "died";
inline constexpr std::string_view kHung = "hung";
inline constexpr std::string_view kNeverArrived = "absent";
inline constexpr std::string_view kHardwareFault = "hardware";
inline constexpr std::string_view kLastingError = "error";  // Starting again would not help.

inline constexpr int kUnknownRank = -1;

std::string_view KindOfFault(const std::exception& error);

// Does nothing if nobody has asked.
void NoteFault(std::string_view kind, int rank = kUnknownRank, std::string_view node = "");

}  // namespace mplan
