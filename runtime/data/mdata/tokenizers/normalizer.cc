#include "runtime/data/mdata/tokenizers/normalizer.h"

#include <utility>

namespace mplan {
namespace {

struct Applier {
  Matcher& matcher;
  std::string& text;
  bool& first;

  void operator()(NormalForm form) const { text = Normalize(text, form); }
  void operator()(const CharacterMap& map) const { text = map.Apply(text); }

  void operator()(const Prepend& step) const {
    if (!text.empty()) text.insert(0, step.prefix);
  }

  void operator()(const Strip& step) const {
    if (step.right) text.resize(text.size() - TrailingSpace(text));
    if (const size_t length = step.left ? LeadingSpace(text) : 0; length > 0) {
      text.erase(0, length);
      first = false;
    }
  }

  void operator()(const Replace& step) const {
    std::string replaced;
    size_t done = 0;
    while (const std::optional<std::string_view> match = matcher.Find(step.regex, text, done)) {
      const size_t start = match->data() - text.data();
      if (start == 0 && step.content.empty()) first = false;
      replaced.append(text, done, start - done).append(step.content);
      done = start + match->size();
    }
    text = std::move(replaced.append(text, done));
  }
};

}  // namespace

void Normalize(const std::vector<Normalizer>& steps, Matcher& matcher, NormalText& normal) {
  for (const Normalizer& step : steps)
    std::visit(Applier{.matcher = matcher, .text = normal.text, .first = normal.first}, step);
}

}  // namespace mplan
