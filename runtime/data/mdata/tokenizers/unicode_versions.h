// Hugging Face `tokenizers` mixes three versions of Unicode: 16 in regular expressions, 17 for the
// Digits pre-tokenizer and 9 for normalization. These tables bridge the gap from the system's libraries.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace mplan {

// What Unicode 15 and 16 added to a general category, such as "L" or "Nd", as the inside of a PCRE2 class.
std::string CategoryAdditions(std::string_view category);

// The script Han in Unicode 16. PCRE2's \p{Han} also takes the punctuation that it shares with other scripts.
inline constexpr std::string_view kHan =
    R"(\x{2E80}-\x{2E99}\x{2E9B}-\x{2EF3}\x{2F00}-\x{2FD5}\x{3005}\x{3007}\x{3021}-\x{3029}\x{3038}-\x{303B})"
    R"(\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FA6D}\x{FA70}-\x{FAD9}\x{16FE2}-\x{16FE3})"
    R"(\x{16FF0}-\x{16FF1}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B739}\x{2B740}-\x{2B81D}\x{2B820}-\x{2CEA1})"
    R"(\x{2CEB0}-\x{2EBE0}\x{2EBF0}-\x{2EE5D}\x{2F800}-\x{2FA1D}\x{30000}-\x{3134A}\x{31350}-\x{323AF})";

// What Unicode 17 added to the numbers.
inline constexpr std::string_view kUnicode17Numbers = R"(\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6})";

// Whether later versions normalize a character that Unicode 9 leaves alone.
bool IsNewToNormalization(int32_t code_point);

}  // namespace mplan
