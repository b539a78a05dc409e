// The steps of a tokenizer.json's normalizer.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "runtime/data/mdata/tokenizers/character_map.h"
#include "runtime/data/mdata/tokenizers/regex.h"
#include "runtime/data/mdata/tokenizers/unicode.h"

namespace mplan {

struct Prepend {
  std::string prefix;
};

struct Replace {
  Regex regex;
  std::string content;
};

struct Strip {
  bool left = false;
  bool right = false;
};

using Normalizer = std::variant<NormalForm, Prepend, Replace, Strip, CharacterMap>;

struct NormalText {
  std::string text;
  bool first = false;  // It starts where the whole text does, until a step removes its start.
};

void Normalize(const std::vector<Normalizer>& steps, Matcher& matcher, NormalText& normal);

}  // namespace mplan
