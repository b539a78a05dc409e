#include "runtime/checkpoint/file.h"
#include "runtime/checkpoint/hugging_face/json_file.h"
#include "runtime/checkpoint/hugging_face/model_folder.h"
#include "runtime/checkpoint/mckpt/commands.h"
#include "runtime/checkpoint/mckpt/origin.h"
#include "runtime/checkpoint/mckpt/staged_folder.h"
#include "runtime/checkpoint/mckpt/tokenizer_files.h"
#include "runtime/checkpoint/mckpt/weights_checkpoint.h"
#include "schema/hugging_face/model_toml.h"
#include "support/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTomlName = "model.toml";

// mrun expands variables in paths.
std::string EscapeDollars(const std::string& path) {
  std::string escaped;
  for (const char letter : path) escaped.append(letter == '$' ? 2 : 1, letter);
  return escaped;
}

std::string FineTuningToml(const nlohmann::json& model, const fs::path& weights) {
  return "# To fine-tune this model, name this file in a config's `extends`.\n" + hf::ModelToml(model) +
         hf::TomlTable("checkpoint", {{"init_from", EscapeDollars(weights)}});
}

}  // namespace

void Run(const ImportCommand& command) {
  const fs::path input = command.input;
  HuggingFaceModel source(input);
  FileContents companions = ReadTokenizerFolder(input);
  // It names the special tokens, and tells transformers which class of tokenizer this is.
  companions[std::string(kConfigName)] = JsonText(ReadJsonObject(input / kConfigName));
  const std::optional<TokenizerRecord> tokenizer = source.tokenizer();

  const StagedFolder output(command.output, {input}, command.force);
  const std::string toml = FineTuningToml(source.model(), output.target());
  WriteFiles(companions, output.path() / kImportedTokenizer);
  WriteWeightsCheckpoint(source, source.weight_type(), canonical(input), output.path());
  WriteDurably(output.path() / kTomlName, toml);
  output.Publish();

  if (!tokenizer) fmt::print(stderr, "mckpt: warning: {} holds no tokenizer\n", command.input);
  if (source.left_out() > 0) {
    fmt::print(stderr,
               "mckpt: note: only the text decoder is imported, and not the {} tensors of a vision tower or "
               "of multi-token prediction\n",
               FormatCount(source.left_out()));
  }
  fmt::print("wrote {}: a {} of {} parameters; to fine-tune it, let a config extend {}\n", command.output,
             source.family().architecture, FormatCount(source.parameters()),
             (fs::path(command.output) / kTomlName).string());
}

}  // namespace mplan
