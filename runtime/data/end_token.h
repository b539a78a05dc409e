// Which token ends a document. `mdata tokenize` writes it and `mckpt export` names it, so the two must agree.
#pragma once

#include <charconv>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace mplan {

// Its text or its id, by `--eod` or else by the files beside a tokenizer, which are named as the parameters
// are. Null if none says.
inline nlohmann::json NamedEndToken(const std::optional<std::string>& flag,
                                    const nlohmann::json& tokenizer_config,
                                    const nlohmann::json& special_tokens_map, const nlohmann::json& config) {
  using nlohmann::json;
  if (flag) {
    int64_t id = 0;
    const auto [end, failure] = std::from_chars(flag->data(), flag->data() + flag->size(), id);
    return failure == std::errc() && end == flag->data() + flag->size() ? json(id) : json(*flag);
  }
  for (const json* file : {&tokenizer_config, &special_tokens_map}) {
    const json token = file->value("eos_token", json());
    if (!token.is_null()) return (token.is_object() ? token.at("content") : token).get<std::string>();
  }
  const json id = config.value("eos_token_id", json());
  return id.is_number_integer() ? id : json();
}

}  // namespace mplan
