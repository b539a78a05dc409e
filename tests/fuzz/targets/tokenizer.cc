// A tokenizer's folder, which encodes the file `text` as mdata does. With a file `export`, it is read as
// `mckpt export` does.
#include <stdexcept>

#include "runtime/checkpoint/mckpt/tokenizer_files.h"
#include "runtime/data/mdata/tokenizer_files.h"
#include "runtime/data/mdata/tokenizers/unicode.h"
#include "tests/fuzz/driver/files.h"

namespace mplan::fuzz {

void Consume(const std::string& input) {
  Files files = Unpack(input);
  Lay(files);
  if (files.contains("export")) {
    ExportTokenizer(files["export"].empty() ? "." : Lines(files["export"]).front(), {}, std::nullopt, 1000);
    return;
  }
  const OpenedTokenizer opened = OpenTokenizer(".", {});
  std::vector<int32_t> ids = opened.start_tokens;
  ids.push_back(opened.end_of_document);
  if (IsUtf8(files["text"])) opened.tokenizer->MakeEncoder()->Encode(files["text"], ids);
  for (const int32_t id : ids) {
    if (id < 0 || id >= opened.vocab) throw std::logic_error("an id is outside the vocabulary");
  }
}

void Mutate(std::string& input, Random& random, const ByteMutator& mutate_bytes) {
  MutateFiles(input, random, mutate_bytes);
}

}  // namespace mplan::fuzz
