#include "runtime/checkpoint/mckpt/tokenizer_files.h"

#include <algorithm>
#include <array>

#include "runtime/checkpoint/file.h"
#include "runtime/checkpoint/hugging_face/families.h"
#include "runtime/checkpoint/hugging_face/json_file.h"
#include "runtime/checkpoint/mckpt/sentencepiece_json.h"
#include "runtime/checkpoint/mckpt/tokenizer_json.h"
#include "runtime/data/end_token.h"
#include "schema/json_integer.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Tokens = std::map<int64_t, std::string>;

constexpr const char* kDescription = "tokenizer.json";
constexpr const char* kSentencePiece = "tokenizer.model";
constexpr const char* kSettings = "tokenizer_config.json";
constexpr const char* kSpecialTokens = "special_tokens_map.json";
constexpr const char* kAddedTokens = "added_tokens.json";
constexpr const char* kGeneration = "generation_config.json";
constexpr std::array<std::string_view, 6> kVocabularyFiles = {
    kDescription, kSentencePiece, "spiece.model", "sentencepiece.model", "vocab.json", "merges.txt"};
constexpr std::array<std::string_view, 6> kSettingsFiles = {
    kSettings, kSpecialTokens, kAddedTokens, kGeneration, "chat_template.jinja", "chat_template.json"};

// A tokenizer as it was found. The objects are empty where it has no such file.
struct Found {
  FileContents files;
  json description;
  json own_special_tokens = json::object();  // A SentencePiece model's.
  json settings = json::object();            // With those of special_tokens_map.json.
  json special_tokens_map = json::object();
  json added_tokens = json::object();
  json generation = json::object();
  json config = json::object();
};

std::optional<fs::path> VocabularyIn(const fs::path& folder) {
  for (const std::string_view name : kVocabularyFiles) {
    if (exists(folder / name)) return folder / name;
  }
  return std::nullopt;
}

// Settings give a token as its text, or as an object with flags.
std::string TextOf(const json& token) { return token.is_object() ? token.at("content") : token; }

// What a folder's settings add to a vocab.json, as in transformers.
void AddGpt2Tokens(Found& found) {
  // Other models ship the same two files, and their classes have other rules for cutting words.
  if (const json kind = found.config.value("model_type", json("gpt2"));
      kind != "gpt2" && !found.settings.contains("tokenizer_class")) {
    throw Error("it would be read as GPT-2's, but its folder says {}; give its tokenizer.json", kind.dump());
  }
  const json& vocab = found.description.at("model").at("vocab");
  std::map<int64_t, json> by_id;
  const auto add = [&by_id](const json& stated, const std::string& text, bool special) -> json& {
    const int32_t id = TokenIdOf(stated, text);
    return by_id[id] = AddedToken(id, text, special);
  };
  for (const auto& [text, id] : found.added_tokens.items()) add(id, text, /*special=*/false);
  if (vocab.contains(kEndOfText)) add(vocab.at(kEndOfText), kEndOfText, /*special=*/true);
  const json decoder = found.settings.value("added_tokens_decoder", json::object());
  for (const auto& [digits, token] : decoder.items())
    add(json::parse(digits), TextOf(token), /*special=*/false).update(token);
  for (const auto& [id, token] : by_id) found.description["added_tokens"].push_back(token);
}

void Describe(const fs::path& file, Found& found) {
  const std::string name = file;
  for (const std::string_view ending : {"vocab.json", "merges.txt"}) {
    if (!name.ends_with(ending)) continue;
    const std::string stem = name.substr(0, name.size() - ending.size());
    found.description = DescribeGpt2(stem + "vocab.json", stem + "merges.txt",
                                     found.settings.value("add_prefix_space", json()) == true);
    return InFile(file, [&] { AddGpt2Tokens(found); });
  }
  const std::string content = ReadSideFile(file);
  if (file.extension() == ".json" || content.starts_with('{')) {
    found.description = ParseJsonObject(content, file);
    return;
  }
  SentencePieceDescription described = InFile(file, [&] { return DescribeSentencePiece(content); });
  found.description = std::move(described.description);
  found.own_special_tokens = std::move(described.special_tokens);
  found.files[kSentencePiece] = content;
}

Found Find(const std::string& name) {
  if (name == "bytes") return {.description = DescribeBytes()};
  if (!exists(fs::path(name)))
    throw Error("the tokenizer {} does not exist; give `bytes`, or a file or folder on this machine", name);
  const std::optional<fs::path> file = is_directory(fs::path(name)) ? VocabularyIn(name) : name;
  if (!file)
    throw Error("{} holds none of {}; name the tokenizer's file", name, fmt::join(kVocabularyFiles, ", "));
  Found found;
  // A file with a name of the user's own may lie among the settings of another model.
  if (std::ranges::count(kVocabularyFiles, file->filename().string()) > 0) {
    const fs::path folder = file->parent_path();
    found.files = ReadTokenizerFolder(folder);
    found.special_tokens_map = ReadOptionalJsonObject(folder / kSpecialTokens);
    found.settings = found.special_tokens_map;
    found.settings.update(ReadOptionalJsonObject(folder / kSettings));
    found.added_tokens = ReadOptionalJsonObject(folder / kAddedTokens);
    found.generation = ReadOptionalJsonObject(folder / kGeneration);
    found.config = ReadOptionalJsonObject(folder / kConfigName);
  }
  Describe(*file, found);
  return found;
}

Tokens TokensOf(const Found& found) {
  Tokens tokens;
  const auto add = [&tokens](const json& id, const std::string& text) { tokens[TokenIdOf(id, text)] = text; };
  const json& vocab = found.description.at("model").at("vocab");
  for (const auto& [key, value] : vocab.items()) {
    if (vocab.is_array()) {
      tokens.emplace(std::ssize(tokens), value.at(0));
    } else {
      add(value, key);
    }
  }
  for (const auto& [text, id] : found.added_tokens.items()) add(id, text);
  const json decoder = found.settings.value("added_tokens_decoder", json::object());
  for (const auto& [id, token] : decoder.items()) add(json::parse(id), TextOf(token));
  for (const json& token : found.description.value("added_tokens", json::array()))
    add(token.at("id"), TextOf(token));
  if (tokens.empty()) throw Error("its vocabulary is empty");
  return tokens;
}

// A token's text, or its id.
json NameOfEnd(const std::optional<std::string>& flag, const Found& found) {
  json name = NamedEndToken(flag, found.settings, found.special_tokens_map, found.config);
  if (!name.is_null()) return name;
  if (found.own_special_tokens.contains("eos_token")) return found.own_special_tokens.at("eos_token");
  std::vector<std::string> usual;
  for (const json& token : found.description.value("added_tokens", json::array())) {
    const std::string text = TextOf(token);
    if (text == kEndOfText || text == "<|end_of_text|>" || text == "</s>") usual.push_back(text);
  }
  if (usual.size() == 1) return usual.front();
  throw Error("its files do not say which token ends a document; give the token or its id with `--eod`");
}

Tokens::const_iterator Lookup(const json& name, const Tokens& tokens) {
  if (name.is_number_integer()) return tokens.find(name.get<int64_t>());
  return std::ranges::find_if(tokens,
                              [&](const auto& token) { return name.is_string() && name == token.second; });
}

// A chat model lists several ids that stop generation, and keeps them if this is one.
json StopIds(const json& listed, int64_t end) {
  return listed.is_array() && std::ranges::count(listed, json(end)) > 0 ? listed : json(end);
}

// A folder that names its class is taken as it is. Otherwise transformers would go by the model's class, and
// might cut words by that family's rules.
void Complete(Found& found, const Tokens& tokens, const std::string& end) {
  json settings = found.settings;
  if (!settings.contains("tokenizer_class")) {
    found.files[kDescription] = found.description.dump();
    settings = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                {"model_input_names", json::array({"input_ids", "attention_mask"})},
                {"clean_up_tokenization_spaces", false}};
    settings.update(found.own_special_tokens);
    if (const auto first = Lookup(found.config.value("bos_token_id", json()), tokens); first != tokens.end())
      settings["bos_token"] = first->second;
    settings.update(found.settings);
  }
  if (const json named = settings.value("eos_token", json()); named.is_null() || TextOf(named) != end)
    settings["eos_token"] = end;
  if (settings == found.settings) return;
  found.files[kSettings] = JsonText(settings);
  found.files.erase(kSpecialTokens);
}

}  // namespace

bool HoldsTokenizer(const fs::path& folder) { return VocabularyIn(folder).has_value(); }

FileContents ReadTokenizerFolder(const fs::path& folder) {
  FileContents files;
  for (const auto& names : {kVocabularyFiles, kSettingsFiles}) {
    for (const std::string_view name : names) {
      if (!exists(folder / name)) continue;
      std::string& content = files[std::string(name)] = ReadSideFile(folder / name);
      // transformers cannot read past one.
      if (content.starts_with(kByteOrderMark)) content.erase(0, kByteOrderMark.size());
      if (name.ends_with(".json")) ParseJsonObject(content, folder / name);
    }
  }
  return files;
}

void WriteFiles(const FileContents& files, const fs::path& folder) {
  CreateFolders(folder);
  for (const auto& [name, content] : files) WriteDurably(folder / name, content);
  SyncFolder(folder);
}

json SpecialIds(const json& config, int64_t model_vocab) {
  json ids;
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    const json id = config.value(key, json());
    ids[key] = id.is_array() || (id.is_number_integer() && id >= 0 && id < model_vocab) ? id : json();
  }
  return ids;
}

ExportedTokenizer ExportTokenizer(const std::string& name, const std::optional<std::string>& end_of_document,
                                  int64_t model_vocab) {
  Found found = Find(name);
  return InFile(name, [&] {
    const Tokens tokens = TokensOf(found);
    const json end_name = NameOfEnd(end_of_document, found);
    const auto end = Lookup(end_name, tokens);
    if (end == tokens.end())
      throw Error("the end-of-document token {} is not in the vocabulary; set another with `--eod`",
                  end_name.dump());
    Complete(found, tokens, end->second);

    json ids = SpecialIds(found.config, model_vocab);
    ids["eos_token_id"] = StopIds(ids.at("eos_token_id"), end->first);
    if (!found.generation.empty()) {
      found.generation["eos_token_id"] =
          StopIds(found.generation.value("eos_token_id", ids.at("eos_token_id")), end->first);
      found.files[kGeneration] = JsonText(found.generation);
    }
    return ExportedTokenizer{.files = std::move(found.files),
                             .vocab = tokens.rbegin()->first + 1,
                             .special_ids = std::move(ids),
                             .config = std::move(found.config)};
  });
}

}  // namespace mplan
