#include "runtime/checkpoint/hugging_face/tokenizer_identity.h"

#include "runtime/checkpoint/file.h"
#include "runtime/checkpoint/hugging_face/special_tokens.h"
#include "runtime/checkpoint/hugging_face/tokenizer_parts.h"

namespace mplan {
namespace {

constexpr std::string_view kWithStartToken = " (with a start token)";

// By its shape, since not every form of a tokenizer says which tokens are special.
bool IsMarker(std::string_view token) {
  return token.size() > 2 &&
         ((token.front() == '<' && token.back() == '>') || (token.front() == '[' && token.back() == ']'));
}

}  // namespace

TokenizerRecord RecordOf(const DescribedTokenizer& tokenizer) {
  // Datasets and checkpoints store the result, so this text must never change.
  std::string listing;
  for (const auto& [id, token] : ModelTokens(tokenizer.description)) {
    if (!IsMarker(token)) listing += fmt::format("{} {} {}\n", id, token.size(), token);
  }
  std::string name = tokenizer.name;
  if (name != kByteTokenizer) name = std::filesystem::absolute(name).lexically_normal();
  if (!InFile(tokenizer.name, [&] { return StartTokens(tokenizer); }).empty()) name += kWithStartToken;
  return {.name = name, .fingerprint = Checksum(listing)};
}

bool AddsStartToken(const TokenizerRecord& record) { return record.name.ends_with(kWithStartToken); }

}  // namespace mplan
