#include "runtime/data/mdata/tokenizers/pipeline.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace mplan {
namespace {

constexpr size_t kCachedWords = size_t{1} << 16;

struct alignas(64) CachedWord {
  uint8_t length = 0;
  uint8_t count = 0;
  std::array<char, 26> bytes{};
  std::array<int32_t, 9> ids{};
};

// The piece with the step's spaces. `storage` holds it if it has changed.
std::string_view Respaced(std::string_view piece, const PreTokenizer& step, bool first,
                          std::string& storage) {
  const bool prefixed =
      (step.prefix == PrefixSpace::kAlways || (step.prefix == PrefixSpace::kFirst && first)) &&
      !piece.starts_with(' ') && !piece.starts_with(step.space);
  if (!prefixed && step.space == " ") return piece;
  if (prefixed) storage = step.space;
  for (const char byte : piece) {
    if (byte == ' ') {
      storage += step.space;
    } else {
      storage += byte;
    }
  }
  return storage;
}

// Below, `first` says that a piece starts where the whole text does.
template <typename WordEncoder>
class PipelineEncoder final : public Encoder {
 public:
  PipelineEncoder(const Pipeline& pipeline, WordEncoder words)
      : pipeline_(pipeline), words_(std::move(words)), cache_(kCachedWords) {}

  void Encode(std::string_view text, std::vector<int32_t>& ids) override {
    pipeline_.raw_tokens.Split(text, ids, [&](std::string_view stretch) {
      NormalText normal{.first = stretch.data() == text.data()};
      if (!pipeline_.normalizers.empty()) {
        normal.text = stretch;
        Normalize(pipeline_.normalizers, matcher_, normal);
        stretch = normal.text;
      }
      pipeline_.normalized_tokens.Split(stretch, ids, [&](std::string_view piece) {
        Cut(piece, normal.first && piece.data() == stretch.data(), 0, ids);
      });
    });
  }

 private:
  // Takes a piece through the pre-tokenizers from `stage` on, and then through the model.
  void Cut(std::string_view piece, bool first, size_t stage, std::vector<int32_t>& ids) {
    if (piece.empty()) return;
    if (stage == pipeline_.pre_tokenizers.size()) {
      EncodeWord(piece, ids);
      return;
    }
    const PreTokenizer& step = pipeline_.pre_tokenizers[stage];
    std::string storage;
    piece = Respaced(piece, step, first, storage);
    const auto pass_on = [&](size_t start, size_t end) {
      if (start < end) Cut(piece.substr(start, end - start), first && start == 0, stage + 1, ids);
    };
    size_t done = 0;
    while (step.regex && done < piece.size()) {
      const std::optional<std::string_view> match = matcher_.Find(*step.regex, piece, done);
      if (!match) break;
      const size_t found = match->data() - piece.data();
      const size_t start = step.join_matches ? done : found;
      if (step.keep_gaps) pass_on(done, start);
      done = found + match->size();
      if (step.keep_matches) pass_on(start, done);
    }
    if (step.keep_gaps) pass_on(done, piece.size());
  }

  // Remembers recent words in a fixed amount of memory.
  void EncodeWord(std::string_view word, std::vector<int32_t>& ids) {
    CachedWord& cached = cache_[std::hash<std::string_view>()(word) % kCachedWords];
    if (word == std::string_view(cached.bytes.data(), cached.length)) {
      for (const int32_t id : std::span(cached.ids).first(cached.count)) ids.push_back(id);
      return;
    }
    const size_t start = ids.size();
    words_.Encode(word, ids);
    const std::span fresh = std::span(ids).subspan(start);
    if (word.size() > cached.bytes.size() || fresh.size() > cached.ids.size()) return;
    cached.length = word.size();
    cached.count = fresh.size();
    std::ranges::copy(word, cached.bytes.begin());
    std::ranges::copy(fresh, cached.ids.begin());
  }

  const Pipeline& pipeline_;
  Matcher matcher_;
  WordEncoder words_;
  std::vector<CachedWord> cache_;
};

class PipelineTokenizer final : public Tokenizer {
 public:
  explicit PipelineTokenizer(Pipeline pipeline) : pipeline_(std::move(pipeline)) {}

  std::unique_ptr<Encoder> MakeEncoder() const override {
    if (const auto* bpe = std::get_if<BpeModel>(&pipeline_.model))
      return std::make_unique<PipelineEncoder<BpeEncoder>>(pipeline_, BpeEncoder(*bpe));
    return std::make_unique<PipelineEncoder<UnigramEncoder>>(
        pipeline_, UnigramEncoder(std::get<UnigramModel>(pipeline_.model)));
  }

 private:
  Pipeline pipeline_;
};

}  // namespace

std::unique_ptr<Tokenizer> MakePipelineTokenizer(Pipeline pipeline) {
  return std::make_unique<PipelineTokenizer>(std::move(pipeline));
}

}  // namespace mplan
