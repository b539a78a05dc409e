#include <fmt/ranges.h>

#include <filesystem>
#include <utility>

#include "runtime/data/dataset_writer.h"
#include "runtime/data/mdata/commands.h"
#include "runtime/data/mdata/encoder_pool.h"
#include "runtime/data/mdata/inputs.h"
#include "runtime/data/mdata/interrupt_cleanup.h"
#include "runtime/data/mdata/progress_bar.h"
#include "runtime/data/mdata/tokenizer_files.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

void RefuseToReplace(const std::string& prefix) {
  for (const std::string& output : DatasetWriter::Paths(prefix)) {
    std::error_code ignored;
    if (exists(std::filesystem::symlink_status(output, ignored)))
      throw Error("{} exists already; choose another `-o`, or replace it with `--force`", output);
  }
}

void PrepareFolder(const std::filesystem::path& prefix) {
  if (!prefix.has_filename() || prefix.filename() == "." || prefix.filename() == "..") {
    throw Error("`-o {}` names a folder; add the name that the two files share, as in {}", prefix.string(),
                (prefix / "corpus").string());
  }
  std::error_code failure;
  if (prefix.has_parent_path()) create_directories(prefix.parent_path(), failure);
  if (failure)
    throw Error("cannot create the folder {}: {}", prefix.parent_path().string(), failure.message());
}

std::optional<int64_t> TotalBytes(const std::vector<Input>& inputs) {
  int64_t total = 0;
  for (const Input& input : inputs) {
    if (!input.size) return std::nullopt;
    total += *input.size;
  }
  return total;
}

void Write(const EncodedBatch& batch, DatasetWriter& writer) {
  const std::span ids(batch.ids);
  size_t start = 0;
  for (const auto& [end, ends_document] : batch.sequences) {
    writer.Append(ids.subspan(start, end - start));
    writer.EndSequence();
    if (ends_document) writer.EndDocument();
    start = end;
  }
  if (start < ids.size()) writer.Append(ids.subspan(start));
}

void TokenizeInputs(const TokenizeCommand& command, const std::vector<Input>& inputs,
                    const OpenedTokenizer& opened, DatasetWriter& writer) {
  DocumentOptions options = command.documents;
  options.bytewise = opened.tokenizer->bytewise();
  ProgressBar progress(TotalBytes(inputs));
  EncoderPool pool(opened, options, command.workers.value_or(UsableCores()), [&](const EncodedBatch& batch) {
    Write(batch, writer);
    progress.Advance(batch.file_bytes, std::ssize(batch.ids));
  });
  try {
    for (const Input& input : inputs) {
      ReadBatches(input.path, options, [&](DocumentBatch batch) { pool.Submit(std::move(batch)); });
    }
  } catch (const Error&) {
    pool.Drain();  // A bad line in a batch under way comes first.
    throw;
  }
  pool.Drain();
}

}  // namespace

void Run(const TokenizeCommand& command) {
  const std::string prefix = StripDatasetEnding(command.output);
  const OpenedTokenizer opened = OpenTokenizer(command.tokenizer, command.special_tokens);
  const std::vector<Input> inputs = ListInputs(command.inputs, prefix);
  for (const Input& input : inputs) CheckInput(input, command.documents);
  if (!command.force) RefuseToReplace(prefix);
  PrepareFolder(prefix);

  InterruptCleanup cleanup(DatasetWriter::PartialPaths(prefix));
  DatasetWriter writer(prefix, TokenTypeFor(opened.vocab));
  TokenizeInputs(command, inputs, opened, writer);
  if (writer.documents() == 0) {
    throw Error("there is no text in {}, so nothing was written",
                command.inputs.size() == 1 ? command.inputs.front() : "any input");
  }
  writer.Record(opened.record);
  writer.Finish();
  if (!command.force) RefuseToReplace(prefix);  // Another job may have written there meanwhile.
  cleanup.Postpone();
  writer.Publish();
  fmt::print(
      "wrote {0}.bin and {0}.idx: {1} document{2}, {3} tokens, a vocabulary of {4}, {5}end-of-document id "
      "{6}\n",
      prefix, FormatCount(writer.documents()), writer.documents() == 1 ? "" : "s",
      FormatCount(writer.tokens()), opened.vocab,
      opened.start_tokens.empty() ? "" : fmt::format("start id {}, ", fmt::join(opened.start_tokens, " ")),
      opened.end_of_document);
}

}  // namespace mplan
