#include "runtime/checkpoint/mckpt/tokenizer_files.h"

#include <algorithm>
#include <array>

#include "runtime/checkpoint/file.h"
#include "runtime/checkpoint/hugging_face/json_file.h"
#include "runtime/checkpoint/hugging_face/tokenizer_identity.h"
#include "runtime/checkpoint/hugging_face/tokenizer_parts.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kSettings = "tokenizer_config.json";
constexpr const char* kSpecialTokens = "special_tokens_map.json";
constexpr const char* kGeneration = "generation_config.json";
constexpr std::array<std::string_view, 6> kSettingsFiles = {
    kSettings, kSpecialTokens, "added_tokens.json", kGeneration, "chat_template.jinja", "chat_template.json"};

// A chat model lists several ids that stop generation, and keeps them if this is one.
json StopIds(const json& listed, int64_t end) {
  return listed.is_array() && std::ranges::count(listed, json(end)) > 0 ? listed : json(end);
}

// A class such as LlamaTokenizer takes only the vocabulary from a tokenizer.json, and cuts text by its own
// rules. The general class follows the whole file, as mdata does.
json GeneralSettings(const DescribedTokenizer& tokenizer) {
  json settings = {{"model_input_names", json::array({"input_ids", "attention_mask"})},
                   {"clean_up_tokenization_spaces", false}};
  if (tokenizer.settings.value("tokenizer_class", json()).dump().starts_with("\"LlamaTokenizer"))
    settings["padding_side"] = "left";  // That class's default.
  settings.update(tokenizer.own_special_tokens);
  if (const std::optional<int32_t> start = NamedStartToken(tokenizer))
    settings["bos_token"] = tokenizer.tokens.at(*start);
  settings.update(tokenizer.settings);
  settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  settings.erase("auto_map");
  return settings;
}

FileContents FilesOf(const DescribedTokenizer& tokenizer, const std::string& end) {
  FileContents files = tokenizer.folder ? ReadTokenizerFolder(*tokenizer.folder) : FileContents();
  if (!tokenizer.sentencepiece_model.empty()) files["tokenizer.model"] = tokenizer.sentencepiece_model;
  json settings = tokenizer.settings;
  if (tokenizer.flaw.empty()) {
    files["tokenizer.json"] = tokenizer.description.dump();
    settings = GeneralSettings(tokenizer);
  } else if (!settings.contains("tokenizer_class") || tokenizer.plain_sentencepiece) {
    // Otherwise its class knows the rules, and mdata made no data with it.
    throw Error("{}", tokenizer.flaw);
  }
  if (const json named = settings.value("eos_token", json()); named.is_null() || TextOfToken(named) != end)
    settings["eos_token"] = end;
  settings["add_bos_token"] = !StartTokens(tokenizer).empty();
  files[kSettings] = JsonText(settings);
  files.erase(kSpecialTokens);
  return files;
}

}  // namespace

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

ExportedTokenizer ExportTokenizer(const std::string& name, const SpecialTokenFlags& flags,
                                  const std::optional<TokenizerRecord>& trained, int64_t model_vocab) {
  DescribedTokenizer tokenizer = DescribeTokenizer(name);
  if (trained && RecordOf(tokenizer).fingerprint != trained->fingerprint) {
    throw Error(
        "the ids of the tokenizer {} stand for other text than those of {}, with which the model was "
        "trained; "
        "give that one with `--tokenizer`",
        name, trained->name);
  }
  return InFile(name, [&] {
    if (flags.start_token) {
      SetStartToken(tokenizer, *flags.start_token);
    } else if (trained) {
      SetStartToken(tokenizer, AddsStartToken(*trained));
    }
    const int32_t end = EndOfDocument(tokenizer, flags.end_of_document);
    FileContents files = FilesOf(tokenizer, tokenizer.tokens.at(end));

    json ids = SpecialIds(tokenizer.config, model_vocab);
    ids["eos_token_id"] = StopIds(ids.at("eos_token_id"), end);
    if (const std::vector<int32_t> start = StartTokens(tokenizer); !start.empty())
      ids["bos_token_id"] = start.front();
    if (files.contains(kGeneration)) {
      json generation = json::parse(files.at(kGeneration));
      generation["eos_token_id"] = StopIds(generation.value("eos_token_id", ids.at("eos_token_id")), end);
      files[kGeneration] = JsonText(generation);
    }
    return ExportedTokenizer{.files = std::move(files),
                             .vocab = tokenizer.vocab(),
                             .special_ids = std::move(ids),
                             .config = std::move(tokenizer.config)};
  });
}

}  // namespace mplan
