#include "runtime/data/mdata/tokenizers/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "runtime/data/mdata/tokenizers/unicode_versions.h"

namespace mplan {
namespace {

bool IsAscii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }
bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

// The first character's length, or a negative number if it is malformed.
utf8proc_ssize_t Decode(std::string_view text, int32_t& code_point) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code_point);
}

void AppendUtf8(int32_t code_point, std::string& text) {
  std::array<uint8_t, 4> bytes{};
  const size_t length = utf8proc_encode_char(code_point, bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), length);
}

bool IsSpace(int32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  return (code_point >= '\t' && code_point <= '\r') || code_point == 0x85 ||
         category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

int CombiningClass(int32_t code_point) { return utf8proc_get_property(code_point)->combining_class; }

// utf8proc's own ordering takes quadratic time on a long run of marks.
void OrderMarks(std::vector<int32_t>& run) {
  for (auto first = run.begin(); first != run.end();) {
    first = std::find_if(first, run.end(), [](int32_t c) { return CombiningClass(c) != 0; });
    const auto last = std::find_if(first, run.end(), [](int32_t c) { return CombiningClass(c) == 0; });
    if (last - first > 1) {
      std::stable_sort(first, last,
                       [](int32_t a, int32_t b) { return CombiningClass(a) < CombiningClass(b); });
    }
    first = last;
  }
}

void Decompose(int32_t code_point, NormalForm form, std::vector<int32_t>& run) {
  std::array<int32_t, 18> parts{};  // The longest decomposition is that of U+FDFA.
  const auto options = form.compatibility
                           ? static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT)
                           : UTF8PROC_DECOMPOSE;
  const auto count = utf8proc_decompose_char(code_point, parts.data(), parts.size(), options, nullptr);
  run.insert(run.end(), parts.begin(), parts.begin() + count);
}

// Moves a run of decomposed characters to the text.
void Flush(std::vector<int32_t>& run, NormalForm form, std::string& text) {
  OrderMarks(run);
  if (form.composed) {
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    run.resize(utf8proc_normalize_utf32(run.data(), std::ssize(run), options));
  }
  for (const int32_t code_point : run) AppendUtf8(code_point, text);
  run.clear();
}

}  // namespace

bool IsUtf8(std::string_view text) {
  for (int32_t ignored = 0; !text.empty();) {
    const utf8proc_ssize_t length = IsAscii(text.front()) ? 1 : Decode(text, ignored);
    if (length < 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

int32_t TakeCodePoint(std::string_view& text) {
  int32_t code_point = 0;
  text.remove_prefix(Decode(text, code_point));
  return code_point;
}

std::string_view TakeCharacter(std::string_view& text) {
  const std::string_view before = text;
  TakeCodePoint(text);
  return before.substr(0, before.size() - text.size());
}

size_t LeadingSpace(std::string_view text) {
  size_t length = 0;
  for (std::string_view rest = text; !rest.empty() && IsSpace(TakeCodePoint(rest));) {
    length = text.size() - rest.size();
  }
  return length;
}

size_t TrailingSpace(std::string_view text) {
  size_t end = text.size();
  while (end > 0) {
    size_t start = end - 1;
    while (IsContinuation(text[start])) --start;
    std::string_view last = text.substr(start);
    if (!IsSpace(TakeCodePoint(last))) break;
    end = start;
  }
  return text.size() - end;
}

std::string Normalize(std::string_view text, NormalForm form) {
  // Older releases of utf8proc drop this vowel after a syllable, though it composes with nothing.
  constexpr int32_t kHangulOYae = 0x11A7;
  std::string normal;
  normal.reserve(text.size());
  std::vector<int32_t> run;
  while (!text.empty()) {
    // ASCII stays as it is, but a mark may join its last character.
    if (const size_t ascii = std::ranges::find_if_not(text, IsAscii) - text.begin(); ascii > 1) {
      Flush(run, form, normal);
      normal += text.substr(0, ascii - 1);
      text.remove_prefix(ascii - 1);
    }
    const int32_t code_point = TakeCodePoint(text);
    if (IsNewToNormalization(code_point) || code_point == kHangulOYae) {
      Flush(run, form, normal);
      AppendUtf8(code_point, normal);
    } else {
      Decompose(code_point, form, run);
    }
  }
  Flush(run, form, normal);
  return normal;
}

}  // namespace mplan
