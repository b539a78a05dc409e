#include "runtime/data/mdata/tokenizer_files.h"

#include "runtime/checkpoint/hugging_face/tokenizer_identity.h"
#include "runtime/data/mdata/text_source.h"
#include "runtime/data/mdata/tokenizers/tokenizer_json.h"
#include "runtime/data/mdata/tokenizers/unicode.h"
#include "support/error.h"
#include "support/hash.h"

namespace mplan {
namespace {

// Unlike ReadSideFile, it also takes UTF-16, packed files and pipes.
std::string ReadText(const std::filesystem::path& path) {
  TextSource source(path);
  std::string text;
  for (std::string stretch = source.Read(); !stretch.empty(); stretch = source.Read()) {
    CheckSideFileSize(std::ssize(text) + std::ssize(stretch), path);
    text += stretch;
  }
  return text;
}

std::unique_ptr<Tokenizer> MakeTokenizer(const DescribedTokenizer& described) {
  if (described.name == kByteTokenizer) return MakeByteTokenizer();
  if (described.plain_sentencepiece) return MakeSentencePieceTokenizer(described.sentencepiece_model);
  if (!described.flaw.empty()) throw Error("{}", described.flaw);
  // The JSON library has checked every other source.
  for (const auto& [id, token] : described.tokens) {
    if (!described.sentencepiece_model.empty() && !IsUtf8(token)) throw Error("piece {} is not UTF-8", id);
  }
  return ReadTokenizerJson(described.description);
}

// Its rules for cutting text are in the Python code beside it.
void RefuseTiktoken(const std::filesystem::path& path) {
  constexpr std::string_view kFile = "tiktoken.model";
  std::error_code ignored;
  if (path.filename() != kFile && (!exists(path / kFile, ignored) || HoldsTokenizer(path))) return;
  throw Error(
      "{} is a tiktoken vocabulary, which lacks the rules for cutting text; convert it to a tokenizer.json, "
      "as "
      "docs/data.md shows",
      path.string());
}

}  // namespace

OpenedTokenizer OpenTokenizer(const std::string& name, const SpecialTokenFlags& flags) {
  // Its documents may come in parts, and each would get one.
  if (name == kByteTokenizer && flags.start_token == true)
    throw Error("the tokenizer `bytes` has no start token; leave out `--bos`");
  if (name != kByteTokenizer) RefuseTiktoken(name);
  DescribedTokenizer described = DescribeTokenizer(name, ReadText);
  OpenedTokenizer opened{.tokenizer = InFile(described.file, [&] { return MakeTokenizer(described); }),
                         .vocab = described.vocab()};
  InFile(name, [&] {
    if (flags.start_token) SetStartToken(described, *flags.start_token);
    opened.start_tokens = StartTokens(described);
    opened.end_of_document = EndOfDocument(described, flags.end_of_document);
  });
  opened.record = RecordOf(described);
  opened.checksum = Hash(described.description.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace),
                         Hash(described.sentencepiece_model));
  return opened;
}

}  // namespace mplan
