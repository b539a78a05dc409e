#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include "runtime/data/mdata/commands.h"
#include "runtime/data/mdata/encoder_pool.h"
#include "runtime/data/mdata/inputs.h"
#include "runtime/data/mdata/libraries.h"
#include "runtime/data/mdata/output.h"
#include "runtime/data/mdata/progress_bar.h"
#include "runtime/data/mdata/tokenizer_files.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/units.h"

namespace mplan {
namespace {

std::optional<int64_t> TotalBytes(const std::vector<Input>& inputs) {
  int64_t total = 0;
  for (const Input& input : inputs) {
    if (!input.size) return std::nullopt;
    total += std::min(*input.size, input.range.end) - input.range.begin;
  }
  return total;
}

// By names without their folders, so that each task may read its own copy of the corpus.
std::string DescribeInputs(const std::vector<Input>& inputs) {
  uint64_t hash = 0;
  for (const Input& input : inputs)
    hash =
        Hash(fmt::format("{}/{}", std::filesystem::path(input.path).filename().string(), *input.size), hash);
  return fmt::format("{} of {} bytes, listed as {:016x}", FormatCount(std::ssize(inputs)),
                     FormatCount(*TotalBytes(inputs)), hash);
}

std::map<std::string, std::string> Recipe(const DocumentOptions& options, const std::vector<Input>& inputs,
                                          const OpenedTokenizer& opened) {
  constexpr std::array kFormats = {"auto", "text", "jsonl"};
  constexpr std::array kUnits = {"paragraph", "line", "file"};
  std::map<std::string, std::string> recipe = {
      {"the inputs", DescribeInputs(inputs)},
      {"the tokenizer", fmt::format("{:016x}", opened.checksum)},
      {"the start token",
       opened.start_tokens.empty() ? "none" : fmt::format("{}", fmt::join(opened.start_tokens, " "))},
      {"the end-of-document token", std::to_string(opened.end_of_document)},
      {"`--format`", kFormats.at(static_cast<size_t>(options.format))},
      {"`--documents`", kUnits.at(static_cast<size_t>(options.unit))},
      {"`--json-key`", options.json_key},
      {"the release of mdata", MPLAN_RELEASE}};
  for (const auto& [name, version] : Libraries()) recipe["the release of " + name] = version;
  return recipe;
}

void Write(const EncodedBatch& batch, DatasetWriter& writer, ContentChecksum& checksum) {
  const std::span ids(batch.ids);
  size_t start = 0;
  const auto append_until = [&](size_t end) {
    writer.Append(ids.subspan(start, end - start));
    checksum.Append(ids.subspan(start, end - start));
    start = end;
  };
  for (const auto& [end, ends_document] : batch.sequences) {
    append_until(end);
    writer.EndSequence();
    if (ends_document) writer.EndDocument();
    checksum.EndSequence(ends_document);
  }
  if (start < ids.size()) append_until(ids.size());
}

ContentChecksum TokenizeInputs(const TokenizeCommand& command, const std::vector<Input>& inputs,
                               const OpenedTokenizer& opened, DatasetWriter& writer) {
  DocumentOptions options = command.documents;
  options.bytewise = opened.tokenizer->bytewise();
  ContentChecksum checksum;
  ProgressBar progress("tokenizing", TotalBytes(inputs));
  EncoderPool pool(opened, options, command.workers.value_or(UsableCores()), [&](const EncodedBatch& batch) {
    Write(batch, writer, checksum);
    progress.Advance(batch.file_bytes, std::ssize(batch.ids));
  });
  try {
    for (const Input& input : inputs)
      ReadBatches(
          input.path, options, [&](DocumentBatch batch) { pool.Submit(std::move(batch)); }, input.range);
  } catch (const Error&) {
    pool.Drain();  // A bad line in a batch under way comes first.
    throw;
  }
  pool.Drain();
  return checksum;
}

}  // namespace

void Run(const TokenizeCommand& command) {
  const std::optional<Part> part = ChoosePart(command.part);
  std::string prefix = StripDatasetEnding(command.output);
  RequireFileName(prefix);
  if (part) prefix = PartPrefix(prefix, *part);
  const OpenedTokenizer opened = OpenTokenizer(command.tokenizer, command.special_tokens);
  const std::vector<Input> all = ListInputs(command.inputs, prefix);
  const std::vector<Input> inputs = part ? InputsOf(*part, all) : all;
  for (const Input& input : inputs) CheckInput(input, command.documents);

  Output output(prefix, TokenTypeFor(opened.vocab), command.force);
  const ContentChecksum checksum = TokenizeInputs(command, inputs, opened, output.writer());
  nlohmann::json record;
  if (part) {
    record = PartRecord{.index = part->index,
                        .count = part->count,
                        .recipe = Recipe(command.documents, all, opened),
                        .documents = output.writer().documents(),
                        .checksum = checksum.value()};
  } else if (output.writer().documents() == 0) {
    throw Error("there is no text in {}, so nothing was written",
                command.inputs.size() == 1 ? command.inputs.front() : "any input");
  }
  output.Publish(opened.record, record);
  fmt::print(
      "{}, a vocabulary of {}, {}end-of-document id {}\n", output.Summary(), opened.vocab,
      opened.start_tokens.empty() ? "" : fmt::format("start id {}, ", fmt::join(opened.start_tokens, " ")),
      opened.end_of_document);
}

}  // namespace mplan
