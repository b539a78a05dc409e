// Text as people save and type it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mplan {

// What stands for bytes that are not UTF-8.
inline constexpr std::string_view kReplacementCharacter = "\uFFFD";

std::string ToValidUtf8(std::string_view bytes);

// A file's bytes as UTF-8 with Unix line ends, or nothing if they are not text.
std::optional<std::string> DecodeText(std::string_view bytes);

// The UTF-8 characters of a valid text.
std::vector<std::string_view> Characters(std::string_view text);

bool IsControl(char c);
bool IsDigit(char c);
bool IsLetter(char c);
// Of a variable's name.
inline bool IsNameCharacter(char c) { return IsLetter(c) || IsDigit(c) || c == '_'; }

// With a space for each control character but the tab, so that it cannot disturb a terminal.
std::string Printable(std::string_view text);

std::string_view Trim(std::string_view text);

// Keeps empty pieces.
std::vector<std::string_view> Split(std::string_view text, std::string_view separators);

// The non-empty pieces, trimmed.
std::vector<std::string> Words(std::string_view text, std::string_view separators = " ");

// Lower case without separators, so that "Zero_Bubble" equals "zero-bubble".
std::string Folded(std::string_view text);

// Takes "10_000", ".95" and "1e4". What a double cannot hold comes back infinite.
std::optional<double> ParseNumber(std::string_view text);

// The candidate that `word` most likely misspells, if any is close.
std::optional<std::string> Nearest(std::string_view word, const std::vector<std::string>& candidates);

// "a", "a or b", "a, b or c", with `quote` around each item.
std::string Alternatives(const std::vector<std::string>& items, std::string_view quote = "");
std::string Alternatives(const std::vector<int64_t>& numbers);

}  // namespace mplan
