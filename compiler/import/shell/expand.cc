#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "compiler/config/text.h"
#include "compiler/import/shell/shell.h"

namespace mplan::importer {
namespace {

// The inside of {1..9}, {01..20..2} or {a..e}.
struct BraceRange {
  int64_t first = 0;
  int64_t last = 0;
  int64_t step = 1;
  size_t width = 0;
  bool is_letters = false;
};

std::optional<BraceRange> ParseRange(std::string_view text) {
  const std::vector<std::string_view> parts = Split(text, ".");
  if ((parts.size() != 3 && parts.size() != 5) || !parts[1].empty()) return std::nullopt;
  const auto is_letter = [](std::string_view part) { return part.size() == 1 && IsLetter(part[0]); };
  if (parts.size() == 3 && is_letter(parts[0]) && is_letter(parts[2]))
    return BraceRange{.first = static_cast<uint8_t>(parts[0][0]),
                      .last = static_cast<uint8_t>(parts[2][0]),
                      .is_letters = true};
  BraceRange range;
  for (size_t i = 0; i < parts.size(); i += 2) {
    int64_t& number = i == 0 ? range.first : i == 2 ? range.last : range.step;
    const std::string_view digits = parts[i];
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
    if (error != std::errc() || digits.size() > 18 || end != digits.data() + digits.size())
      return std::nullopt;
    if (i < 4 && parts[i].size() > 1 && parts[i][0] == '0')
      range.width = std::max(parts[0].size(), parts[2].size());
  }
  range.step = std::max<int64_t>(std::abs(range.step), 1);
  return range;
}

// The positions of the brace at `open`, of its commas and of its closing brace; none if it has none.
std::vector<size_t> BracePunctuation(const Word& word, size_t open) {
  std::vector<size_t> marks = {open};
  int depth = 0;
  for (size_t i = open + 1; i < word.size(); ++i) {
    if (word[i].IsBare("{")) ++depth;
    if (depth == 0 && (word[i].IsBare(",") || word[i].IsBare("}"))) marks.push_back(i);
    if (word[i].IsBare("}") && depth-- == 0) return marks;
  }
  return {};
}

}  // namespace

Fields Shell::Expand(const std::vector<Word>& words) {
  Fields fields;
  for (const Word& word : words) ExpandBraces(word, 0, fields);
  return fields;
}

void Shell::ExpandBraces(const Word& word, size_t from, Fields& fields) {
  const Nesting nesting(depth_, report_, place_);
  for (size_t open = from; open < word.size(); ++open) {
    if (!word[open].IsBare("{")) continue;
    Spend(word.size());
    const std::vector<size_t> marks = BracePunctuation(word, open);
    const auto expand_with = [&](const Word& middle) {
      Word choice(word.begin(), word.begin() + open);
      choice.insert(choice.end(), middle.begin(), middle.end());
      choice.insert(choice.end(), word.begin() + marks.back() + 1, word.end());
      for (const Part& part : choice) SpendOnText(part.text.size() + sizeof(Part));
      ExpandBraces(choice, open, fields);
    };
    if (marks.size() > 2) {
      for (size_t i = 1; i < marks.size(); ++i)
        expand_with({word.begin() + marks[i - 1] + 1, word.begin() + marks[i]});
      return;
    }
    const bool holds_text =
        marks.size() == 2 && marks[1] == open + 2 && word[open + 1].IsBare(word[open + 1].text);
    const std::optional<BraceRange> range = holds_text ? ParseRange(word[open + 1].text) : std::nullopt;
    if (!range) continue;
    for (int64_t done = 0; done <= std::abs(range->last - range->first); done += range->step) {
      const int64_t value = range->first + (range->last < range->first ? -done : done);
      expand_with(
          {{.place = place_,
            .text = range->is_letters ? std::string(1, static_cast<char>(value))
                                      : fmt::format("{:0{}}", value, std::max<size_t>(range->width, 1))}});
    }
    return;
  }
  SplitFields(PiecesOf(word), fields);
}

std::string Shell::Separators() { return Read("IFS", 0, place_).value_or(" \t\n"); }

void Shell::SplitFields(const Pieces& pieces, Fields& fields) {
  const std::string separators = WithoutUnknowns(Separators()).substr(0, 64);
  std::string field;
  bool is_begun = false;
  bool is_pattern = false;
  bool is_split = false;
  bool is_quoted = false;
  bool ended_at_blank = false;
  const auto finish = [&] {
    if (!std::exchange(is_begun, false)) return;
    Spend(4);
    SpendOnText(field.size());
    if (!is_quoted) field = AsPossibleList(field);
    const bool names_files = std::exchange(is_pattern, false) && field.find('/') != std::string::npos;
    fields.push_back(names_files ? Output("the list of files that match the pattern") : field);
    // A variable from the environment is taken to be one word.
    const auto is_output = [this](const std::string& word) {
      const Unknown* unknown = IsOneUnknown(word) ? unknowns_.In(word)[0] : nullptr;
      return unknown != nullptr && !unknown->IsVariable() && unknown->kind != Unknown::Kind::kArgument;
    };
    if (names_files || (is_split && is_output(field))) lists_.insert(fields.back());
    field.clear();
  };
  for (const Piece& piece : pieces) {
    if (piece.starts_field) finish();
    is_begun |= piece.is_quoted;
    Spend(piece.text.size() / 8);
    for (const char c : piece.text) {
      if (!piece.splits || separators.find(c) == std::string::npos) {
        field += c;
        is_split = piece.splits;
        is_quoted = piece.is_quoted;
        is_begun = true;
        is_pattern |= !piece.is_quoted && (c == '*' || c == '?');
        ended_at_blank = false;
      } else if (c == ' ' || c == '\t' || c == '\n') {
        ended_at_blank |= is_begun;
        finish();
      } else {
        is_begun |= !std::exchange(ended_at_blank, false);
        finish();
      }
    }
  }
  finish();
}

std::string Shell::ExpandText(const Word& word) {
  std::string text;
  for (const Piece& piece : PiecesOf(word)) text.append(piece.starts_field ? " " : "").append(piece.text);
  SpendOnText(text.size());
  return text;
}

std::string Shell::ExpandPattern(const Word& word) {
  std::string pattern;
  for (const Piece& piece : PiecesOf(word)) {
    for (const char c : piece.text) {
      if (piece.is_quoted && std::string_view("*?[]\\").find(c) != std::string_view::npos) pattern += '\\';
      pattern += c;
    }
  }
  return pattern;
}

Shell::Pieces Shell::PiecesOf(const Word& word) {
  const Nesting nesting(depth_, report_, place_);
  Pieces pieces;
  for (const Part& part : word) {
    const size_t before = pieces.size();
    switch (part.kind) {
      case Part::Kind::kText:
        NoteFlags(part);
        if (&part == word.data() && !part.is_quoted && (part.text == "~" || part.text.starts_with("~/"))) {
          pieces.push_back({Read("HOME", 0, part.place).value_or(""), /*is_quoted=*/true});
          pieces.push_back({part.text.substr(1)});
        } else {
          pieces.push_back({part.text, part.is_quoted});
        }
        break;
      case Part::Kind::kParameter:
        for (Piece& piece : ExpandParameter(part)) pieces.push_back(std::move(piece));
        break;
      case Part::Kind::kCommand: pieces.push_back({Substitute(part), part.is_quoted, !part.is_quoted}); break;
      case Part::Kind::kArithmetic:
        pieces.push_back({Calculate(ExpandText(part.operands[0])), part.is_quoted});
        break;
    }
    for (size_t i = before; i < pieces.size(); ++i) SpendOnText(pieces[i].text.size());
  }
  return pieces;
}

std::string Shell::Substitute(const Part& part) {
  if (part.text == "process") return Output("the process substitution");
  const bool noted_flags = std::exchange(notes_flags_, true);
  std::string output = OutputOf([&] { Subshell([&] { Run(*part.command); }); });
  notes_flags_ = noted_flags;
  output.erase(output.find_last_not_of('\n') + 1);
  return output;
}

// A flag is placed where the script last spelt it out, however it then travels to the launch.
void Shell::NoteFlags(const Part& part) {
  if (!notes_flags_) return;
  const std::string& text = part.text;
  const auto in_flag = [](char c) { return IsLetter(c) || IsDigit(c) || c == '-' || c == '_'; };
  for (size_t start = text.find("--"); start != std::string::npos;) {
    const size_t end = std::find_if_not(text.begin() + start, text.end(), in_flag) - text.begin();
    const std::string flag = text.substr(start, end - start);
    Spend(8);
    if (part.place.is_exact || !flag_places_.contains(flag)) flag_places_[flag] = part.place.After(start);
    start = text.find("--", end);
  }
}

}  // namespace mplan::importer
