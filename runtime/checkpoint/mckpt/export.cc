#include <algorithm>

#include "runtime/checkpoint/changes.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/hugging_face/json_file.h"
#include "runtime/checkpoint/hugging_face/model_folder.h"
#include "runtime/checkpoint/mckpt/commands.h"
#include "runtime/checkpoint/mckpt/origin.h"
#include "runtime/checkpoint/mckpt/staged_folder.h"
#include "runtime/checkpoint/mckpt/tokenizer_files.h"
#include "runtime/checkpoint/mckpt/transfer.h"
#include "schema/hugging_face/config.h"
#include "schema/tensor.h"
#include "support/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

const char* TorchName(pb::DType dtype) {
  if (dtype == pb::BF16) return "bfloat16";
  return dtype == pb::F16 ? "float16" : "float32";
}

std::optional<ExportedTokenizer> ChooseTokenizer(const ExportCommand& command, const Checkpoint& checkpoint,
                                                 const std::optional<fs::path>& origin) {
  const int64_t vocab = checkpoint.model().at("vocab");
  const std::optional<TokenizerRecord> trained = checkpoint.tokenizer();
  if (command.tokenizer) {
    ExportedTokenizer tokenizer = ExportTokenizer(*command.tokenizer, command.special_tokens, trained, vocab);
    if (tokenizer.vocab <= vocab) return tokenizer;
    throw Error("the tokenizer {} has {} ids, but `model.vocab` is {}; give the one that made the run's data",
                *command.tokenizer, tokenizer.vocab, vocab);
  }
  if (origin && HoldsTokenizer(*origin))
    return ExportTokenizer(*origin, command.special_tokens, trained, vocab);
  if (command.special_tokens.end_of_document || command.special_tokens.start_token)
    throw Error("`--eod`, `--bos` or `--no-bos` needs a tokenizer; name it with `--tokenizer`");
  return std::nullopt;
}

json ModelToExport(const Checkpoint& checkpoint, const json& original) {
  json model = checkpoint.model();
  // Fine-tuning on short sequences does not shorten what the model was made for.
  if (const json length = original.value("text_config", original).value("max_position_embeddings", json());
      length.is_number_integer())
    model["seq_length"] = std::max(model.at("seq_length"), length);
  return model;
}

// Only biases may be missing from the checkpoint, and only multi-token prediction from the layout.
void CheckLayout(const std::vector<StoredTensor>& tensors, const Checkpoint& checkpoint) {
  Shapes stored = checkpoint.shapes();
  std::erase_if(stored, [](const auto& entry) { return IsOfPrediction(entry.first); });
  Shapes expected;
  for (const StoredTensor& tensor : tensors) {
    for (const auto& [parameter, whole] : tensor.parts) {
      if (stored.contains(parameter) || (!parameter.ends_with(".bias") && !tensor.gradient_free))
        expected[parameter] = whole;
    }
  }
  if (expected != stored)
    throw Error("the parameters of {} are not those of its [model] table", checkpoint.path().string());
}

void WriteWeights(Checkpoint& checkpoint, const std::vector<StoredTensor>& tensors, pb::DType dtype,
                  int64_t shard_bytes, const fs::path& folder) {
  const int64_t elements = CountElements(tensors);
  const auto files = CutIntoFiles(tensors, shard_bytes / ElementBytes(dtype));
  Transfer transfer(checkpoint, dtype, elements);
  int64_t bytes = 0;
  for (const StoredTensor& tensor : tensors)
    bytes += CountElements({&tensor, 1}) * ElementBytes(TypeOf(tensor, dtype));
  json index = {{"metadata", {{"total_parameters", CountParameters(tensors)}, {"total_size", bytes}}}};
  for (size_t number = 0; number < files.size(); ++number) {
    const std::string name = files.size() == 1
                                 ? std::string(kWeightsName)
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", number + 1, files.size());
    transfer.Write(files[number], folder / name, SafetensorsWriter::Checksums::kWithout);
    for (const StoredTensor& tensor : files[number]) index["weight_map"][tensor.name] = name;
  }
  if (files.size() > 1) WriteDurably(folder / kIndexName, JsonText(index));
}

void WarnOfNoTokenizer(const Manifest& manifest) {
  fmt::print(
      stderr, "mckpt: warning: the folder has no tokenizer{}; to add one, export with `--tokenizer` and {}\n",
      manifest.origin.empty() ? "" : fmt::format(", since none was found through {}", manifest.origin),
      manifest.tokenizer ? fmt::format("the one that it was trained with, {}", manifest.tokenizer->name)
                         : "the one that made the run's data");
}

}  // namespace

void Run(const ExportCommand& command) {
  if (IsHuggingFaceFolder(command.input))
    throw Error("{} is a Hugging Face folder already; `mckpt import` reads those", command.input);
  Checkpoint checkpoint(FindCheckpoint(command.input));
  const pb::DType dtype = command.dtype.value_or(checkpoint.manifest().weight_type);
  const std::optional<fs::path> origin = FindOrigin(checkpoint.path());
  const json original = origin ? ReadOptionalJsonObject(*origin / kConfigName) : json::object();
  const std::optional<ExportedTokenizer> tokenizer = ChooseTokenizer(command, checkpoint, origin);

  // transformers chooses a tokenizer's class by the model's too, so the tokenizer's own family is preferred.
  json config = hf::WriteConfig(ModelToExport(checkpoint, original),
                                hf::FamilyOf(tokenizer ? tokenizer->config : original));
  const hf::FamilyModel exported = hf::ReadConfig(config);
  const std::vector<StoredTensor> tensors = hf::TensorLayout(exported);
  CheckLayout(tensors, checkpoint);
  config.update(tokenizer ? tokenizer->special_ids : SpecialIds(original, config.at("vocab_size")));
  // The row that the run spared, whatever the tokenizer's folder names.
  if (const json pad_token = checkpoint.model().value("pad_token", json(-1)); pad_token >= 0)
    config["pad_token_id"] = pad_token;
  config["dtype"] = config["torch_dtype"] = TorchName(dtype);

  const StagedFolder output(command.output, {command.input}, command.force);
  WriteWeights(checkpoint, tensors, dtype, command.shard_bytes, output.path());
  if (tokenizer) WriteFiles(tokenizer->files, output.path());
  WriteDurably(output.path() / kConfigName, JsonText(config));  // Last, since nothing loads without it.
  output.Publish();

  if (std::ranges::any_of(checkpoint.shapes(), IsOfPrediction, &Shapes::value_type::first))
    fmt::print(stderr,
               "mckpt: note: the modules of multi-token prediction are left out, as the logits do not depend "
               "on them\n");
  if (!tokenizer) WarnOfNoTokenizer(checkpoint.manifest());
  fmt::print("wrote {}: step {} as a {} of {} parameters in {}{}\n", command.output,
             checkpoint.manifest().position.step, exported.family->architecture,
             FormatCount(CountParameters(tensors)), TorchName(dtype),
             tokenizer
                 ? fmt::format(", with the tokenizer {}", command.tokenizer.value_or(origin.value_or("")))
                 : "");
}

}  // namespace mplan
