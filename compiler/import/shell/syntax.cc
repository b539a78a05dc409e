#include "compiler/import/shell/syntax.h"

#include <algorithm>

#include "compiler/config/text.h"

namespace mplan::importer {

size_t NameSize(std::string_view text) {
  if (text.empty() || IsDigit(text[0])) return 0;
  return std::ranges::find_if_not(text, IsNameCharacter) - text.begin();
}

bool IsAmong(std::string_view word, std::string_view names) {
  while (!names.empty()) {
    const size_t size = std::min(names.find(' '), names.size());
    if (names.substr(0, size) == word) return true;
    names.remove_prefix(std::min(size + 1, names.size()));
  }
  return false;
}

Nesting::Nesting(int& depth, const Report& report, Place place) : depth_(depth) {
  constexpr int kDeepest = 300;
  if (depth_ == kDeepest)
    report.Refuse(place, "runaway-script", "the script nests too deeply; does something here call itself?");
  ++depth_;
}

}  // namespace mplan::importer
