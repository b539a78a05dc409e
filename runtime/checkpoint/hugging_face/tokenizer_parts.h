// Parts of a tokenizer.json, which describes a tokenizer to Hugging Face's `tokenizers`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace mplan {

inline constexpr const char* kEndOfText = "<|endoftext|>";
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// An entry of a description's `added_tokens`.
nlohmann::json AddedToken(int64_t id, const std::string& content, bool special);

// Ids 0 to 255 are bytes, and 256 is kEndOfText.
nlohmann::json DescribeBytes();

// With GPT-2's rules, and no added tokens.
nlohmann::json DescribeByteLevel(nlohmann::json vocab, nlohmann::json merges, bool add_prefix_space);

// Takes the content of a merges.txt.
nlohmann::json ParseMerges(std::string text, const std::filesystem::path& path);

// A description's vocabulary by id, without the added tokens.
std::map<int64_t, std::string> ModelTokens(const nlohmann::json& description);

// Settings give a token as its text, or as an object with flags.
std::string TextOfToken(const nlohmann::json& token);

}  // namespace mplan
