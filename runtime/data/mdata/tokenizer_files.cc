#include "runtime/data/mdata/tokenizer_files.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "runtime/checkpoint/hugging_face/json_file.h"
#include "runtime/data/end_token.h"
#include "runtime/data/mdata/line_reader.h"
#include "runtime/data/mdata/tokenizers/tokenizer_json.h"
#include "runtime/data/mdata/tokenizers/unicode.h"
#include "schema/error.h"
#include "schema/json_integer.h"

namespace mplan {
namespace {

using nlohmann::json;
using Path = std::filesystem::path;

constexpr std::array kSentencePieceNames = {"tokenizer.model", "spiece.model", "sentencepiece.model"};

// The files beside a Hugging Face tokenizer. One that is missing is an empty object.
struct Settings {
  json tokenizer_config = json::object();
  json special_tokens_map = json::object();
  json added_tokens = json::object();
  json config = json::object();
};

// Unlike ReadJsonObject, it also takes UTF-16, packed files and pipes.
json ReadJson(const Path& path) {
  TextSource source(path);
  std::string text;
  for (std::string stretch = source.Read(); !stretch.empty(); stretch = source.Read()) {
    CheckSideFileSize(std::ssize(text) + std::ssize(stretch), path);
    text += stretch;
  }
  return ParseJsonObject(text, path);
}

// A file with a name of the user's own may lie among the settings of another model.
Settings ReadSettings(const Path& file) {
  const std::string name = file.filename();
  const bool standard = name == "tokenizer.json" || name == "vocab.json" || name == "merges.txt" ||
                        std::ranges::count(kSentencePieceNames, name) > 0;
  const auto read = [&](const char* sibling) {
    const Path path = file.parent_path() / sibling;
    return standard && exists(path) ? ReadJson(path) : json::object();
  };
  return {.tokenizer_config = read("tokenizer_config.json"),
          .special_tokens_map = read("special_tokens_map.json"),
          .added_tokens = read("added_tokens.json"),
          .config = read("config.json")};
}

// Settings give a token as its text, or as an object with flags.
json AsTokenObject(const json& token) { return token.is_string() ? json{{"content", token}} : token; }

json ReadMergesTxt(const Path& path) {
  json merges = json::array();
  int64_t bytes = 0;
  for (LineReader reader(path); reader.Next();) {
    CheckSideFileSize(bytes += std::ssize(reader.line()) + 1, path);
    if (reader.blank() || reader.line().starts_with("#version")) continue;
    std::istringstream words(reader.line());
    std::string left;
    std::string right;
    std::string extra;
    if (!IsUtf8(reader.line()) || !(words >> left >> right) || words >> extra) {
      throw Error("{}: a merge must be two tokens in UTF-8, with a space between them", reader.Place());
    }
    merges.push_back(json::array({left, right}));
  }
  if (merges.empty()) throw Error("{} holds no merges", path.string());
  return merges;
}

json Gpt2AddedTokens(const Settings& settings, const json& vocab) {
  std::map<int64_t, json> by_id;
  for (const auto& [text, id] : settings.added_tokens.items())
    by_id[TokenIdOf(id, text)] = AsTokenObject(text);
  const json decoder = settings.tokenizer_config.value("added_tokens_decoder", json::object());
  for (const auto& [id, token] : decoder.items()) by_id[TokenIdOf(json::parse(id), id)] = token;

  json special = json::array({"<|endoftext|>"});
  for (const json* file : {&settings.tokenizer_config, &settings.special_tokens_map}) {
    for (const auto& [key, value] : file->items()) {
      if (key.ends_with("_token") && (value.is_string() || value.is_object())) special.push_back(value);
      if (key.ends_with("_special_tokens") && value.is_array())
        special.insert(special.end(), value.begin(), value.end());
    }
  }
  for (const json& entry : special) {
    const json token = AsTokenObject(entry);
    const auto known = vocab.find(token.at("content").get<std::string>());
    if (known != vocab.end() && known->is_number_integer()) by_id.try_emplace(known->get<int64_t>(), token);
  }

  json tokens = json::array();
  for (auto& [id, token] : by_id) {
    token["id"] = id;
    tokens.push_back(token);
  }
  return tokens;
}

// Other models ship the same two files, and keep their own rules for cutting words in code.
void RefuseOtherClasses(const Settings& settings) {
  std::string kind = settings.tokenizer_config.value("tokenizer_class", "");
  if (kind.empty()) kind = settings.config.value("model_type", "gpt2");
  if (kind != "gpt2" && !kind.starts_with("GPT2Tokenizer")) {
    throw Error("these are read as GPT-2's, but their folder says `{}`; give its tokenizer.json", kind);
  }
}

std::unique_ptr<Tokenizer> OpenGpt2(const Path& vocab, const Path& merges, const Settings& settings) {
  json description;
  description["model"]["vocab"] = ReadJson(vocab);
  description["model"]["merges"] = ReadMergesTxt(merges);
  return InFile(fmt::format("{} and {}", vocab.string(), merges.string()), [&] {
    RefuseOtherClasses(settings);
    description["pre_tokenizer"] = {
        {"type", "ByteLevel"},
        {"add_prefix_space", settings.tokenizer_config.value("add_prefix_space", false)}};
    description["added_tokens"] = Gpt2AddedTokens(settings, description["model"]["vocab"]);
    return ReadTokenizerJson(description);
  });
}

std::unique_ptr<Tokenizer> OpenFile(const Path& file, const Settings& settings) {
  const std::string name = file;
  for (const std::string_view ending : {"vocab.json", "merges.txt"}) {
    if (!name.ends_with(ending)) continue;
    const std::string stem = name.substr(0, name.size() - ending.size());
    return OpenGpt2(stem + "vocab.json", stem + "merges.txt", settings);
  }
  if (file.extension() != ".json") {
    const std::string model = ReadSideFile(file);
    if (!model.starts_with('{')) {
      if (auto tokenizer = MakeSentencePieceTokenizer(model)) return tokenizer;
      throw Error(
          "{} is neither JSON nor a whole SentencePiece model; for a tiktoken file, as Llama 3 has, give "
          "the model's tokenizer.json",
          name);
    }
  }
  const json description = ReadJson(file);
  return InFile(name, [&] { return ReadTokenizerJson(description); });
}

Path ChooseFile(const Path& folder) {
  Path description = folder / "tokenizer.json";
  for (const char* name : kSentencePieceNames) {
    if (!exists(folder / name)) continue;
    if (!exists(description)) return folder / name;
    const json content = ReadJson(description);
    return InFile(description, [&] { return IsByteLevel(content); }) ? description : folder / name;
  }
  if (exists(description)) return description;
  if (exists(folder / "vocab.json")) return folder / "vocab.json";
  throw Error(
      "{} holds no tokenizer.json, tokenizer.model, spiece.model or vocab.json; name the tokenizer's file",
      folder.string());
}

int32_t CheckedId(int64_t id, const Tokenizer& tokenizer) {
  if (id >= 0 && id < tokenizer.vocab()) return static_cast<int32_t>(id);
  throw Error("the end-of-document id {} is outside the vocabulary of {}; set another with `--eod`", id,
              tokenizer.vocab());
}

int32_t IdOf(const std::string& token, const Tokenizer& tokenizer) {
  if (const std::optional<int32_t> id = tokenizer.Find(token)) return *id;
  throw Error("the end-of-document token `{}` is not in the vocabulary; set another with `--eod`", token);
}

int32_t FindEnd(const std::optional<std::string>& flag, const Settings& settings,
                const Tokenizer& tokenizer) {
  const json name =
      NamedEndToken(flag, settings.tokenizer_config, settings.special_tokens_map, settings.config);
  if (name.is_string()) return IdOf(name.get<std::string>(), tokenizer);
  if (!name.is_null()) return CheckedId(name.get<int64_t>(), tokenizer);
  if (const std::optional<int32_t> id = tokenizer.usual_end()) return *id;
  throw Error("its files do not say which token ends a document; give the token or its id with `--eod`");
}

}  // namespace

OpenedTokenizer OpenTokenizer(const std::string& name, const std::optional<std::string>& end_of_document) {
  OpenedTokenizer opened;
  Settings settings;
  if (name == "bytes") {
    opened.tokenizer = MakeByteTokenizer();
  } else {
    std::error_code failure;
    const std::filesystem::file_status status = std::filesystem::status(name, failure);
    if (failure) {
      throw Error("cannot read the tokenizer {}: {}; give `bytes`, or a file or folder on this machine", name,
                  failure.message());
    }
    const Path file = is_directory(status) ? ChooseFile(name) : Path(name);
    settings = ReadSettings(file);
    opened.tokenizer = OpenFile(file, settings);
  }
  opened.end_of_document =
      InFile(name, [&] { return FindEnd(end_of_document, settings, *opened.tokenizer); });
  return opened;
}

}  // namespace mplan
