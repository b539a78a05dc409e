#include <malloc.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <map>

#include "runtime/data/mdata/commands.h"
#include "runtime/data/mdata/libraries.h"
#include "support/cli/program.h"

namespace mplan {
namespace {

template <typename Enum>
void AddChoice(CLI::App& app, const std::string& flag, Enum& value,
               const std::map<std::string, Enum>& choices, const std::string& help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& [name, choice] : choices) names.push_back(name);
  app.add_option_function<std::string>(
         flag, [&value, choices](const std::string& name) { value = choices.at(name); }, help)
      ->transform(CLI::IsMember(names, CLI::ignore_case));
}

void AddOutput(CLI::App& app, std::string& prefix, bool& force) {
  app.add_option("-o,--output", prefix, "Write PREFIX.bin, PREFIX.idx and PREFIX.mdata")
      ->type_name("PREFIX")
      ->required();
  app.add_flag("--force", force, "Replace files of those names");
}

void AddPartFlags(CLI::App& app, PartFlags& flags) {
  app.add_flag("--array", flags.array,
               "Write only this task's part, one for each task of its Slurm array, for `mdata merge`");
  CLI::Option* count =
      app.add_option("--parts", flags.count,
                     "Write only one of so many parts (default with --array: the array's size)")
          ->check(CLI::Range(1, kMostParts).description(""));
  app.add_option("--part", flags.index, "Which part, from 0 (default: the task's number in its Slurm array)")
      ->check(CLI::Range(0, kMostParts - 1).description(""))
      ->needs(count);
}

void AddTokenize(CLI::App& mdata, TokenizeCommand& command) {
  CLI::App& app = *mdata.add_subcommand("tokenize", "Turn text into a .bin/.idx dataset");
  app.add_option("INPUT", command.inputs,
                 "Parquet, Arrow, JSONL or plain text, or a folder of them; - is standard input")
      ->required();
  AddOutput(app, command.output, command.force);
  app.add_option("--tokenizer", command.tokenizer,
                 "A Hugging Face folder, a tokenizer.json, a SentencePiece model or GPT-2's vocab.json "
                 "(default: bytes, where ids 0-255 are the text and 256 ends a document)")
      ->type_name("PATH");
  app.add_option("--eod", command.special_tokens.end_of_document,
                 "What ends each document (default: as the tokenizer's files say)")
      ->type_name("TOKEN|ID");
  CLI::Option* bos = app.add_flag_callback(
      "--bos", [&command] { command.special_tokens.start_token = true; },
      "Give each document the start token (default: if the tokenizer adds one)");
  app.add_flag_callback(
         "--no-bos", [&command] { command.special_tokens.start_token = false; },
         "Give no document the start token")
      ->excludes(bos);
  app.add_option("--workers", command.workers, "How many threads encode (default: one for each usable core)")
      ->check(CLI::Range(1, 4096).description(""));
  AddChoice(
      app, "--format", command.documents.format,
      {{"auto", InputFormat::kAuto}, {"text", InputFormat::kText}, {"jsonl", InputFormat::kJsonl}},
      "The format of inputs other than Parquet and Arrow (default: auto, from each file's name and start)");
  AddChoice(
      app, "--documents", command.documents.unit,
      {{"paragraph", DocumentUnit::kParagraph}, {"line", DocumentUnit::kLine}, {"file", DocumentUnit::kFile}},
      "What one document of plain text is (default: paragraph, which blank lines end)");
  CLI::Option* key = app.add_option("--json-key", command.documents.json_key,
                                    "The key that holds the text in JSONL (default: text)");
  app.add_option("--column", command.documents.json_key,
                 "Another name for --json-key, which also chooses a table's column")
      ->excludes(key);
  AddPartFlags(app, command.part);
  app.callback([&command] { Run(command); });
}

void AddMerge(CLI::App& mdata, MergeCommand& command) {
  CLI::App& app = *mdata.add_subcommand("merge", "Join the parts that several tasks have tokenized");
  app.add_option("PART", command.parts, "The parts, or the PREFIX that their tasks were given")->required();
  AddOutput(app, command.output, command.force);
  app.callback([&command] { Run(command); });
}

void AddInspect(CLI::App& mdata, InspectCommand& command) {
  CLI::App& app = *mdata.add_subcommand("inspect", "Check a dataset and summarise it");
  app.add_option("PREFIX", command.path, "The path that the .bin and .idx share, or either file")->required();
  app.add_flag("--json", command.json, "Print one JSON object");
  app.add_flag("--full", command.full, "Read every token of a large dataset, instead of a sample");
  app.callback([&command] { Run(command); });
}

void AddSamples(CLI::App& mdata, SamplesCommand& command) {
  CLI::App& app =
      *mdata.add_subcommand("samples", "Print the samples that a run reads, one JSON array a line");
  app.add_option("PLAN", command.plan, "A plan from `mplan compile`")->required();
  AddChoice(app, "--split", command.split,
            {{"train", Split::kTrain},
             {"validation", Split::kValidation},
             {"valid", Split::kValidation},
             {"test", Split::kTest}},
            "Whose samples (default: train)");
  const CLI::Validator is_count = CLI::Range(int64_t{0}, INT64_MAX / 2).description("");
  app.add_option("--count", command.count, "How many (default: 1)")->check(is_count);
  app.add_option("--skip", command.skip, "How many to leave out first (default: 0)")->check(is_count);
  app.callback([&command] { Run(command); });
}

void AddPrepare(CLI::App& mdata, PrepareCommand& command) {
  CLI::App& app =
      *mdata.add_subcommand("prepare", "Check a plan's data and build its sample order, ahead of the job");
  app.add_option("PLAN", command.plan, "A plan from `mplan compile`")->required();
  app.callback([&command] { Run(command); });
}

int Main(int argc, char** argv) {
  // A limit on file size then fails the write, and the partial files are removed.
  std::signal(SIGXFSZ, SIG_IGN);
  // Left to adapt, glibc puts a table's pages in its heap, where their holes add up.
  mallopt(M_MMAP_THRESHOLD, 768 << 10);
  mallopt(M_TRIM_THRESHOLD, 4 << 20);
  CLI::App app("Makes and examines training data.", "mdata");
  app.require_subcommand(0, 1);
  TokenizeCommand tokenize;
  MergeCommand merge;
  InspectCommand inspect;
  SamplesCommand samples;
  PrepareCommand prepare;
  AddTokenize(app, tokenize);
  AddMerge(app, merge);
  AddInspect(app, inspect);
  AddSamples(app, samples);
  AddPrepare(app, prepare);
  return ParseCommandLine(app, argc, argv, {.libraries = Libraries}).value_or(0);
}

}  // namespace
}  // namespace mplan

int main(int argc, char** argv) { return mplan::RunProgram("mdata", mplan::Main, argc, argv); }
