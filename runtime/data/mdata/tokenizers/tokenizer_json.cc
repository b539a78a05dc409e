#include "runtime/data/mdata/tokenizers/tokenizer_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/data/mdata/tokenizers/byte_level.h"
#include "runtime/data/mdata/tokenizers/regex_dialect.h"
#include "schema/error.h"
#include "schema/json_integer.h"

namespace mplan {
namespace {

using nlohmann::json;

constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Text goes one call deeper for each pre-tokenizer.
constexpr size_t kMostSteps = 100;

bool Has(const json& object, const char* key) { return object.contains(key) && !object.at(key).is_null(); }

template <typename T>
T Get(const json& object, const char* key, T fallback) {
  return Has(object, key) ? object.at(key).get<T>() : std::move(fallback);
}

std::string TypeOf(const json& step) { return step.at("type").get<std::string>(); }

void AppendSteps(const json& step, const char* list, std::vector<const json*>& steps) {
  if (TypeOf(step) != "Sequence") {
    steps.push_back(&step);
    return;
  }
  for (const json& inner : step.at(list)) AppendSteps(inner, list, steps);
}

// The steps of the normalizer or the pre-tokenizer, with sequences flattened.
std::vector<const json*> Steps(const json& description, const char* key, const char* list) {
  std::vector<const json*> steps;
  if (Has(description, key)) AppendSteps(description.at(key), list, steps);
  if (steps.size() > kMostSteps)
    throw Error("`{}` has {} steps, and the limit is {}", key, steps.size(), kMostSteps);
  return steps;
}

std::vector<NormalForm> ReadNormalizer(const json& description) {
  std::vector<NormalForm> forms;
  for (const json* step : Steps(description, "normalizer", "normalizers")) {
    const std::string type = TypeOf(*step);
    if (type != "NFC" && type != "NFD" && type != "NFKC" && type != "NFKD") {
      throw Error("the normalizer `{}` is not supported; NFC, NFD, NFKC and NFKD are", type);
    }
    forms.push_back({.compatibility = type.starts_with("NFK"), .composed = type.ends_with('C')});
  }
  return forms;
}

PreTokenizer ReadSplit(const json& step) {
  const json& pattern = step.at("pattern");
  const bool literal = pattern.contains("String");
  const auto source = pattern.at(literal ? "String" : "Regex").get<std::string>();
  PreTokenizer split{.regex = Regex(literal ? LiteralRegex(source) : TranslateRegex(source), source)};
  const auto behavior = step.at("behavior").get<std::string>();
  if (behavior == "Removed") {
    split.keep_matches = Get(step, "invert", false);
    split.keep_gaps = !split.keep_matches;
  } else if (behavior != "Isolated") {
    throw Error("the Split behavior `{}` is not supported; Isolated and Removed are", behavior);
  }
  return split;
}

PreTokenizer ReadPreTokenizer(const json& step, bool last) {
  const std::string type = TypeOf(step);
  if (type == "Split") return ReadSplit(step);
  if (type == "Digits") {
    return {.regex = Regex(DigitRegex() + (Get(step, "individual_digits", false) ? "" : "+"), type)};
  }
  if (type != "ByteLevel") {
    throw Error("the pre-tokenizer `{}` is not supported; ByteLevel, Split, Digits and Sequence are", type);
  }
  if (!last) throw Error("a pre-tokenizer after `ByteLevel` is not supported");
  PreTokenizer byte_level{.add_prefix_space = step.at("add_prefix_space").get<bool>()};
  if (Get(step, "use_regex", true)) byte_level.regex = Regex(TranslateRegex(kGpt2Words), kGpt2Words);
  return byte_level;
}

// A vocabulary spells each byte as one character: itself if it is visible in Latin-1, and otherwise the
// next free one from U+0100.
std::unordered_map<int32_t, char> BytesByCharacter() {
  std::unordered_map<int32_t, char> bytes;
  int32_t next_free = 0x100;
  for (int32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? byte : next_free++] = static_cast<char>(byte);
  }
  return bytes;
}

// Empty for a spelling that no text can produce.
std::string BytesOf(std::string_view spelling, const std::unordered_map<int32_t, char>& alphabet) {
  std::string bytes;
  while (!spelling.empty()) {
    const auto byte = alphabet.find(TakeCodePoint(spelling));
    if (byte == alphabet.end()) return "";
    bytes += byte->second;
  }
  return bytes;
}

Vocabulary ReadVocabulary(const json& tokens) {
  if (!tokens.is_object() || tokens.empty())
    throw Error("the vocabulary must be an object of tokens and ids");
  Vocabulary vocabulary(tokens.size());
  for (const auto& [token, id] : tokens.get_ref<const json::object_t&>())
    vocabulary.emplace(token, TokenIdOf(id, token));
  return vocabulary;
}

// "left right" in older files, and ["left", "right"] in newer ones.
std::pair<std::string, std::string> ReadPair(const json& merge) {
  if (merge.is_array() && merge.size() == 2)
    return {merge[0].get<std::string>(), merge[1].get<std::string>()};
  const std::string text = merge.is_string() ? merge.get<std::string>() : "";
  if (std::ranges::count(text, ' ') != 1) throw Error("the merge {} is not a pair of tokens", merge.dump());
  return {text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)};
}

MergeTable ReadMerges(const json& list, const Vocabulary& vocabulary) {
  std::vector<Merge> merges;
  for (const json& entry : list.get_ref<const json::array_t&>()) {
    if (entry.is_string() && entry.get_ref<const std::string&>().starts_with("#version")) continue;
    const std::pair<std::string, std::string> pair = ReadPair(entry);
    const auto id_of = [&](const std::string& token) {
      const auto found = vocabulary.find(token);
      if (found != vocabulary.end()) return found->second;
      throw Error("the merge `{} {}` needs `{}`, which is not in the vocabulary", pair.first, pair.second,
                  token);
    };
    merges.push_back({.left = id_of(pair.first),
                      .right = id_of(pair.second),
                      .merged = id_of(pair.first + pair.second),
                      .rank = static_cast<int32_t>(merges.size())});
  }
  return MergeTable(merges);
}

void RefuseOtherModels(const json& model) {
  if (const auto type = Get<std::string>(model, "type", "BPE"); type != "BPE") {
    throw Error("the model `{}` is not supported; only byte-level BPE is, or a SentencePiece .model file",
                type);
  }
  const auto refuse_if = [&](bool used, const char* key) {
    if (used) throw Error("the BPE option `{}` is not supported", key);
  };
  refuse_if(Get(model, "dropout", 0.0) != 0, "dropout");
  refuse_if(Get(model, "byte_fallback", false), "byte_fallback");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    refuse_if(!Get<std::string>(model, key, "").empty(), key);
  }
}

BpeModel ReadModel(const json& model, const Vocabulary& vocabulary) {
  BpeModel bpe{.fuse_unknown = Get(model, "fuse_unk", false),
               .merges = ReadMerges(model.at("merges"), vocabulary)};
  bpe.byte_tokens.fill(kNoToken);
  const bool ignore_merges = Get(model, "ignore_merges", false);
  const std::unordered_map<int32_t, char> alphabet = BytesByCharacter();
  for (const auto& [token, id] : vocabulary) {
    std::string bytes = BytesOf(token, alphabet);
    if (bytes.size() == 1) bpe.byte_tokens[static_cast<unsigned char>(bytes.front())] = id;
    if (ignore_merges) bpe.whole_words.emplace(std::move(bytes), id);
  }
  if (Has(model, "unk_token") && std::ranges::count(bpe.byte_tokens, kNoToken) > 0) {
    const auto name = model.at("unk_token").get<std::string>();
    if (!vocabulary.contains(name)) throw Error("the `unk_token`, `{}`, is not in the vocabulary", name);
    bpe.unknown = vocabulary.at(name);
  }
  return bpe;
}

void ReadAddedTokens(const json& list, ByteLevelPipeline& pipeline, Vocabulary& vocabulary) {
  for (const json& entry : list) {
    auto text = entry.at("content").get<std::string>();
    if (text.empty()) continue;
    if (Get(entry, "single_word", false)) {
      throw Error("`single_word`, which the added token `{}` sets, is not supported", text);
    }
    // Hugging Face numbers new tokens in order, whatever ids the file states.
    const int32_t id = vocabulary.try_emplace(text, static_cast<int32_t>(vocabulary.size())).first->second;
    if (const int32_t stated = TokenIdOf(Get<json>(entry, "id", id), text); stated != id) {
      throw Error("the added token `{}` states the id {}, but its place gives it {}", text, stated, id);
    }
    const AddedToken token{
        .id = id, .strip_left = Get(entry, "lstrip", false), .strip_right = Get(entry, "rstrip", false)};
    if (Get(entry, "normalized", false)) {
      for (const NormalForm form : pipeline.normal_forms) text = Normalize(text, form);
      pipeline.normalized_tokens.Add(text, token);
    } else {
      pipeline.raw_tokens.Add(text, token);
    }
  }
}

}  // namespace

bool IsByteLevel(const json& description) {
  return std::ranges::any_of(Steps(description, "pre_tokenizer", "pretokenizers"),
                             [](const json* step) { return TypeOf(*step) == "ByteLevel"; });
}

std::unique_ptr<Tokenizer> ReadTokenizerJson(const json& description) {
  if (!Has(description, "model") || !description.at("model").is_object()) {
    throw Error("there is no `model` object, so this is not a tokenizer.json");
  }
  if (!IsByteLevel(description)) {
    throw Error(
        "there is no `ByteLevel` pre-tokenizer, and only byte-level BPE is read from JSON; for a "
        "SentencePiece tokenizer, give its .model file");
  }
  const json& model = description.at("model");
  RefuseOtherModels(model);
  ByteLevelPipeline pipeline{.normal_forms = ReadNormalizer(description)};
  const std::vector<const json*> steps = Steps(description, "pre_tokenizer", "pretokenizers");
  for (const json* step : steps)
    pipeline.pre_tokenizers.push_back(ReadPreTokenizer(*step, step == steps.back()));
  Vocabulary vocabulary = ReadVocabulary(model.at("vocab"));
  pipeline.model = ReadModel(model, vocabulary);
  ReadAddedTokens(Get(description, "added_tokens", json::array()), pipeline, vocabulary);
  return MakeByteLevelTokenizer(std::move(pipeline), std::move(vocabulary));
}

}  // namespace mplan
