#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace mplan {

bool IsUtf8(std::string_view text);

// The rest take valid UTF-8.

// Removes the text's first character and returns it.
int32_t TakeCodePoint(std::string_view& text);
std::string_view TakeCharacter(std::string_view& text);

// How many bytes of Unicode's White_Space start or end the text.
size_t LeadingSpace(std::string_view text);
size_t TrailingSpace(std::string_view text);

// NFC is {.composed = true}, NFKD is {.compatibility = true}, and so on.
struct NormalForm {
  bool compatibility = false;
  bool composed = false;
};

// By the rules of Unicode 9, as Hugging Face does.
std::string Normalize(std::string_view text, NormalForm form);

}  // namespace mplan
