// Megatron-LM asks its tokenizer for the vocabulary, so no flag need give it. Likewise for the end token.
#include <fmt/core.h>

#include <array>

#include "compiler/config/text.h"
#include "compiler/import/end_token.h"
#include "compiler/import/files.h"
#include "compiler/import/token_count.h"
#include "compiler/import/translate.h"

namespace mplan::importer {
namespace {

namespace fs = std::filesystem;

struct WellKnown {
  std::string_view name;
  int64_t size;
  std::optional<int64_t> end_token;  // Llama 3's base and chat models on the hub differ.
};

// Types of tokenizer, and the starts of names on Hugging Face's hub.
constexpr std::array<WellKnown, 9> kWellKnown = {{
    {"GPT2BPETokenizer", 50257, 50256},
    {"Llama2Tokenizer", 32000, 2},
    {"Llama3Tokenizer", 128256, 128001},
    {"TikTokenizer", 131072, 2},
    {"gpt2", 50257, 50256},
    {"openai-community/gpt2", 50257, 50256},
    {"meta-llama/Llama-2-", 32000, 2},
    {"meta-llama/Llama-3.", 128256, {}},
    {"meta-llama/Meta-Llama-3", 128256, {}},
}};

// The tokenizer's file, if the path is a folder that has one.
fs::path FileIn(const fs::path& path) {
  std::error_code ignored;
  for (const char* name : {"tokenizer.json", "tokenizer.model", "vocab.json"}) {
    if (is_regular_file(path / name, ignored)) return path / name;
  }
  return path;
}

// A path inside the container may be another outside it.
std::optional<fs::path> FindTokenizer(const Translation& run, const std::string& word) {
  const Unknowns& unknowns = run.session.unknowns;
  const std::string path = unknowns.Show(InFolder(run.launch.folder, word));
  std::optional<fs::path> file = FindFile(path, run.session.request);
  const JobOptions::Choice* mounts = run.job.Find(Resource::kMounts);
  for (const std::string& mount : Words(mounts == nullptr ? "" : unknowns.Show(mounts->value), ",")) {
    const std::vector<std::string> sides = Words(mount, ":");
    if (file || sides.size() < 2) continue;
    if (const auto outside = Rebase(path, sides[1], sides[0])) file = FindFile(*outside, run.session.request);
  }
  return file;
}

std::string ValueOf(const Translation& run, std::string_view flag) {
  return run.flags.Has(flag) ? run.flags.Find(flag)->values[0] : "";
}

std::string TokenizerType(const Translation& run) {
  const std::string type = ValueOf(run, "tokenizer-type");
  return type.empty() && run.flags.Has("vocab-file") && run.flags.Has("merge-file") ? "GPT2BPETokenizer"
                                                                                    : type;
}

// Those that are on this machine, each with its flag.
std::vector<std::pair<std::string_view, fs::path>> TokenizerFiles(const Translation& run,
                                                                  const std::string& type) {
  std::vector<std::pair<std::string_view, fs::path>> files;
  for (const std::string_view flag :
       {"tokenizer-model", "tokenizer-file", "tokenizer-name-or-path", "vocab-file"}) {
    // A script may name the files of several tokenizers, and the type chooses.
    const bool is_gpt2 = type == "GPT2BPETokenizer";
    const bool is_vocab_file = flag == "vocab-file";
    if (is_vocab_file ? !is_gpt2 && run.flags.Has("tokenizer-model") : is_gpt2 && run.flags.Has("vocab-file"))
      continue;
    const std::optional<fs::path> file =
        ValueOf(run, flag).empty() ? std::nullopt : FindTokenizer(run, ValueOf(run, flag));
    if (file) files.emplace_back(flag, FileIn(*file));
  }
  return files;
}

Reason ReadFrom(const Translation& run, std::string_view flag) {
  return run.Because(flag, "Read from " + BaseName(run.session.unknowns.Show(ValueOf(run, flag))));
}

bool ReadTokenizer(const Translation& run, const std::string& type) {
  for (const auto& [flag, file] : TokenizerFiles(run, type)) {
    if (const int64_t count = CountTokens(file); count > 0) {
      run.draft.Set("model.vocab", count, ReadFrom(run, flag));
      return true;
    }
    run.Warn(flag, "unread-file", fmt::format("cannot read `{}` as a tokenizer", file.string()));
  }
  return false;
}

// Under the name that the script uses.
std::optional<std::pair<std::string, WellKnown>> FindWellKnown(const Translation& run,
                                                               const std::string& type) {
  for (const std::string& name :
       {type, ValueOf(run, "tokenizer-model"), ValueOf(run, "tokenizer-name-or-path")}) {
    for (const WellKnown& known : kWellKnown) {
      if (known.name.find('/') == std::string_view::npos ? name == known.name : name.starts_with(known.name))
        return std::pair(run.session.unknowns.Show(name), known);
    }
  }
  return std::nullopt;
}

Reason UsualFor(const Translation& run, const std::string& name) {
  return run.Because("tokenizer-type", "Usual for " + name + "; its file was not read");
}

void TranslateEndToken(const Translation& run) {
  const std::string key = "data.documents.end_token";
  const std::string type = TokenizerType(run);
  if (run.draft.Has(key)) return;
  if (type == "NullTokenizer" && run.flags.Has("null-tokenizer-eod-id")) {
    run.draft.Parse(key, ValueOf(run, "null-tokenizer-eod-id"), run.Because("null-tokenizer-eod-id"));
    return;
  }
  if (type == "NullTokenizer") {
    run.draft.Set(key, run.draft.Integer("model.vocab") - 1,
                  run.Because("tokenizer-type", "NullTokenizer's last id"));
    return;
  }
  for (const auto& [flag, file] : TokenizerFiles(run, type)) {
    if (const std::optional<int64_t> id = ReadEndToken(file)) {
      run.draft.Set(key, *id, ReadFrom(run, flag));
      return;
    }
  }
  const auto known = FindWellKnown(run, type);
  if (const std::optional<int64_t> id = known ? known->second.end_token : std::nullopt; known && id) {
    run.draft.Set(key, *id, UsualFor(run, known->first));
    run.session.report.Note(
        fmt::format("documents are taken to end with {}'s usual token {}", known->first, *id));
    return;
  }
  run.session.report.Fail(run.Because("tokenizer-type").place, "unknown-end-token",
                          "only the tokenizer knows which token ends a document, and no file here says",
                          {"say where its files are with `--path-map FOLDER=LOCAL_FOLDER`",
                           fmt::format("`--set {}=ID` gives the key directly", key)});
}

}  // namespace

void TranslateDocuments(const Translation& run) {
  Draft& draft = run.draft;
  const std::string positions = "data.documents.reset_positions";
  const bool resets_attention = draft.Is("data.documents.reset_attention", true);
  // Within a document rotary positions count only as distances, which a reset leaves as they are.
  if (draft.Is(positions, true) && draft.Is("model.position", "rope") && !resets_attention &&
      !draft.IsOverridden(positions)) {
    draft.Erase(positions);
    run.Warn("reset-position-ids", "ignored-flag",
             "Megatron-LM's rotary positions ignore `--reset-position-ids`",
             {fmt::format("if you meant it, set `{}`", positions)});
  }
  if (resets_attention && !draft.IsOverridden("data.documents.reset_attention")) {
    run.Warn("reset-attention-mask", "stricter-mask",
             "here `--reset-attention-mask` keeps attention within each document, but Megatron-LM's default "
             "attention kernels ignore that mask, so the original run may have read across documents",
             {"to train as those kernels do, import with `--drop reset-attention-mask`"});
  }
  if (run.flags.Has("eod-mask-loss") && draft.Is("data.documents.mask_end_loss", true) &&
      !run.flags.Has("calculate-per-token-loss")) {
    run.session.report.Note(
        "with `--eod-mask-loss` the loss differs slightly from Megatron-LM's: each counted token of the "
        "global batch weighs the same, as with `--calculate-per-token-loss`, and not each micro-batch");
  }
  if (resets_attention || draft.Is(positions, true) || draft.Is("data.documents.mask_end_loss", true))
    TranslateEndToken(run);
}

void TranslateVocabulary(const Translation& run) {
  Draft& draft = run.draft;
  if (draft.Has("model.vocab")) return;
  if (!run.launch.logged_vocabulary.empty()) {
    draft.Parse("model.vocab", run.launch.logged_vocabulary, run.Because("", "As logged, without padding"));
    return;
  }
  const std::string type = TokenizerType(run);
  const bool is_sized_by_flag = type == "NullTokenizer" || type == "TikTokenizer";
  if (!is_sized_by_flag && ReadTokenizer(run, type)) return;
  if (run.flags.Has("vocab-size")) {
    draft.Parse("model.vocab", ValueOf(run, "vocab-size"), run.Because("vocab-size"));
    if (!is_sized_by_flag && !type.empty()) {
      run.Warn("vocab-size", "unread-file",
               "the vocabulary is taken from `--vocab-size`, but Megatron-LM takes it from the tokenizer's "
               "file, which cannot be read here",
               {"say where it is with `--path-map FOLDER=LOCAL_FOLDER`"});
    } else if (type == "NullTokenizer" && !run.flags.Has("mock-data")) {
      run.Warn(
          "vocab-size", "version-dependent",
          "in Megatron-LM of 2025, NullTokenizer has one token more than `--vocab-size`, to end documents",
          {"`model.vocab` must be above the `max_token` of `mdata inspect`"});
    }
    return;
  }
  if (const auto known = FindWellKnown(run, type)) {
    const auto& [name, facts] = *known;
    draft.Set("model.vocab", facts.size, UsualFor(run, name));
    run.session.report.Note(fmt::format(
        "the tokenizer's file was not read, so the vocabulary is {}'s usual {}", name, facts.size));
    return;
  }
  run.session.report.Fail(run.Because("tokenizer-type").place, "unknown-vocabulary",
                          "only the tokenizer knows the vocabulary, and its file cannot be read here",
                          {"say where it is with `--path-map FOLDER=LOCAL_FOLDER`",
                           "`--set model.vocab=VALUE` gives the key directly"});
}

}  // namespace mplan::importer
