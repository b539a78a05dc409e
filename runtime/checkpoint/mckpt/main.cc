#include <CLI/CLI.hpp>
#include <csignal>
#include <map>

#include "runtime/checkpoint/mckpt/commands.h"
#include "runtime/checkpoint/mckpt/staged_folder.h"
#include "schema/hugging_face/family.h"
#include "support/cli/program.h"
#include "support/error.h"

namespace mplan {
namespace {

const char* RefuseEmpty(const std::string& path) { return path.empty() ? "the path is empty" : ""; }

void AddPath(CLI::App& app, const std::string& name, std::string& path, const std::string& help) {
  app.add_option(name, path, help)->type_name("PATH")->required()->check(RefuseEmpty);
}

void AddImport(CLI::App& mckpt, ImportCommand& command) {
  CLI::App& app = *mckpt.add_subcommand("import", "Turn a Hugging Face model into a checkpoint and its TOML");
  AddPath(app, "HF_FOLDER", command.input, "A model in safetensors, of the type " + hf::ListModelTypes());
  AddPath(app, "OUTPUT,-o,--output", command.output, "A new or empty folder");
  app.add_flag("--force", command.force, "Replace an earlier import or export");
  app.callback([&command] { Run(command); });
}

void AddExport(CLI::App& mckpt, ExportCommand& command) {
  CLI::App& app = *mckpt.add_subcommand("export", "Turn a checkpoint into a folder that transformers loads");
  AddPath(app, "CHECKPOINT", command.input, "A checkpoint, or a run's folder for its newest");
  AddPath(app, "OUTPUT,-o,--output", command.output, "A new or empty folder");
  const std::map<std::string, pb::DType> dtypes = {{"fp32", pb::F32},  {"float32", pb::F32},
                                                   {"bf16", pb::BF16}, {"bfloat16", pb::BF16},
                                                   {"fp16", pb::F16},  {"float16", pb::F16}};
  app.add_option_function<std::string>(
         "--dtype", [&command, dtypes](const std::string& name) { command.dtype = dtypes.at(name); },
         "The weights' type (default: the narrowest that loses nothing)")
      ->type_name("fp32|bf16|fp16")
      ->transform(CLI::IsMember(dtypes, CLI::ignore_case).description(""));
  app.add_option(
         "--tokenizer", command.tokenizer,
         "What `mdata tokenize --tokenizer` was given, such as a folder or `bytes` (default: that of the "
         "model that the run started from)")
      ->type_name("PATH")
      ->check(RefuseEmpty);
  app.add_option("--eod", command.special_tokens.end_of_document,
                 "What ends a document (default: as the tokenizer's files say)")
      ->type_name("TOKEN|ID");
  CLI::Option* bos = app.add_flag_callback(
      "--bos", [&command] { command.special_tokens.start_token = true; },
      "Let the tokenizer add its start token (default: as in the training data)");
  app.add_flag_callback(
         "--no-bos", [&command] { command.special_tokens.start_token = false; }, "Let it add none")
      ->excludes(bos);
  app.add_flag("--force", command.force, "Replace an earlier import or export");
  app.add_option("--shard-size", command.shard_bytes, "The most in one file of weights (default: 5GB)")
      ->type_name("SIZE")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(int64_t{1}, INT64_MAX).description(""));
  app.callback([&command] { Run(command); });
}

void AddAverage(CLI::App& mckpt, AverageCommand& command) {
  CLI::App& app =
      *mckpt.add_subcommand("average", "Make a checkpoint of the mean of several checkpoints' weights");
  app.add_option("CHECKPOINT", command.inputs,
                 "Checkpoints of one model. A run's folder stands for its newest")
      ->type_name("PATH")
      ->required()
      ->check(RefuseEmpty);
  AddPath(app, "-o,--output", command.output, "A new or empty folder");
  app.add_flag("--force", command.force, "Replace an earlier import, export or average");
  app.callback([&command] { Run(command); });
}

void AddVerify(CLI::App& mckpt, VerifyCommand& command) {
  CLI::App& app = *mckpt.add_subcommand("verify", "Check every byte against its checksum");
  AddPath(app, "CHECKPOINT", command.path, "A checkpoint, or a run's folder for all of its own");
  app.callback([&command] { Run(command); });
}

void AddList(CLI::App& mckpt, ListCommand& command) {
  CLI::App& app = *mckpt.add_subcommand("list", "Show a run's checkpoints");
  AddPath(app, "FOLDER", command.folder, "The run's `checkpoint.dir`");
  app.callback([&command] { Run(command); });
}

int Main(int argc, char** argv) {
  // A limit on file size then fails the write, and the partial folder is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  CLI::App app("Examines and averages checkpoints, and converts them from and to Hugging Face folders.",
               "mckpt");
  app.require_subcommand(0, 1);
  ImportCommand importing;
  ExportCommand exporting;
  AverageCommand average;
  VerifyCommand verify;
  ListCommand list;
  AddImport(app, importing);
  AddExport(app, exporting);
  AddAverage(app, average);
  AddVerify(app, verify);
  AddList(app, list);
  return ParseCommandLine(app, argc, argv).value_or(0);
}

}  // namespace
}  // namespace mplan

int main(int argc, char** argv) {
  const int status = mplan::RunProgram("mckpt", mplan::Main, argc, argv);
  if (status == mplan::kExitFailed) mplan::RaiseInterruption();
  return status;
}
