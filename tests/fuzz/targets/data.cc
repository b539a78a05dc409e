// A dataset, `set.idx` with `set.bin`, or else the text that `mdata tokenize` reads.
#include <array>

#include "runtime/data/datasets.h"
#include "runtime/data/mdata/documents.h"
#include "tests/fuzz/driver/files.h"

namespace mplan::fuzz {
namespace {

void ReadSamples() {
  constexpr int kLength = 8;
  pb::Plan plan;
  plan.mutable_training()->set_seq_length(kLength);
  plan.mutable_training()->set_vocab(1 << 20);
  pb::Data& data = *plan.mutable_data();
  data.add_paths("set");
  data.add_split(1);
  data.add_requested_samples(20);
  data.set_end_token(0);
  const Corpus corpus(plan);
  const Datasets datasets = OpenDatasets(corpus, {corpus.FirstLeg(Split::kTrain)});
  std::array<int32_t, kLength + 1> tokens{};
  for (int64_t sample = 0; sample < datasets.train->size(); ++sample) datasets.train->Read(sample, tokens);
}

void ReadText(const std::string& name, const DocumentOptions& options) {
  ReadBatches(name, options, [&options](const DocumentBatch& batch) {
    ForEachDocument(batch, options, [](std::string_view text, TextEnd) { std::ignore = std::string(text); });
  });
}

}  // namespace

void Consume(const std::string& input) {
  const Files files = Unpack(input);
  Lay(files);
  if (files.contains("set.idx")) return ReadSamples();
  if (files.contains("text.jsonl")) return ReadText("text.jsonl", {});
  for (const bool bytewise : {true, false}) {
    for (const DocumentUnit unit : {DocumentUnit::kParagraph, DocumentUnit::kLine, DocumentUnit::kFile})
      ReadText("text", {.unit = unit, .bytewise = bytewise});
  }
}

void Mutate(std::string& input, Random& random, const ByteMutator& mutate_bytes) {
  MutateFiles(input, random, mutate_bytes);
}

}  // namespace mplan::fuzz
